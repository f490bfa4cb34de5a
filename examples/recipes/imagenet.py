"""The usual ImageNet script, on scikit-learn's handwritten digits."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import steadyrun as sr

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--lr", type=float, default=0.05)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


class AverageMeter:
    def __init__(self):
        self.sum = self.count = 0

    def update(self, value, n):
        self.sum += value * n
        self.count += n

    @property
    def avg(self):
        return self.sum / self.count


def train(loader, model, criterion, optimizer, epoch):
    losses = AverageMeter()
    model.train()
    for i, (images, target) in run.enumerate(loader):
        loss = criterion(model(images + 0.05 * torch.randn_like(images)), target)
        losses.update(loss.item(), len(target))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if (i + 1) % 10 == 0:
            print(f"Epoch {epoch} [{i + 1}/{len(loader)}] loss {losses.avg:.3f}")


def validate(loader, model):
    top1 = AverageMeter()
    model.eval()
    with torch.no_grad():
        for images, target in loader:
            top1.update((model(images).argmax(1) == target).float().mean().item(), len(target))
    return top1.avg


torch.manual_seed(args.seed)
digits = load_digits()
pixels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
train_set, val_set = random_split(TensorDataset(pixels, torch.tensor(digits.target)), [0.8, 0.2])
train_loader = DataLoader(train_set, batch_size=64, shuffle=True)
val_loader = DataLoader(val_set, batch_size=256)

features = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2)
model = nn.Sequential(*features, nn.Linear(16 * 6 * 6, 10))
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=1e-4)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.1)
best = {"acc1": 0.0, "epoch": None}

with sr.Run("runs/imagenet", args, best="max:acc1") as run:
    run.track(model=model, optimizer=optimizer, scheduler=scheduler, best=best)
    for epoch in run.epochs(args.epochs):
        train(train_loader, model, criterion, optimizer, epoch)
        acc1 = validate(val_loader, model)
        run.log(acc1=acc1)
        scheduler.step()
        if acc1 > best["acc1"]:
            best.update(acc1=acc1, epoch=epoch)

print(f"Best accuracy {best['acc1']:.3f}, in epoch {best['epoch']}")
