"""Warm up a new head, then fine-tune everything with another optimizer and another loader."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import steadyrun as sr


def train_one_epoch(run, loader, model, opt):
    model.train()
    for images, labels in run.steps(loader):
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        opt.step()
        opt.zero_grad()
        run.log(loss=loss)


def accuracy(model, data):
    model.eval()
    hits = sr.predict(lambda batch: model(batch[0]).argmax(1) == batch[1], DataLoader(data, 256))
    return hits.float().mean()


with sr.Run("runs/two-phases", best="max:acc") as run:
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    train_set, val_set = random_split(TensorDataset(pixels.float() / 16, labels), [0.8, 0.2])
    body = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1)).requires_grad_(False)
    model = nn.Sequential(body, head := nn.Linear(128, 10))

    opt = torch.optim.SGD(head.parameters(), lr=0.5)
    loader = DataLoader(train_set, 128, shuffle=True)
    run.track(model=model, opt=opt)
    for _ in run.epochs(2):
        train_one_epoch(run, loader, model, opt)
        run.log(acc=accuracy(model, val_set), train_loss=run.epoch_means()["loss"])

    body.requires_grad_(True)
    opt = torch.optim.AdamW(model.parameters(), lr=3e-3)
    sched = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 4)
    loader = DataLoader(train_set, 64, shuffle=True)
    run.track(opt=opt, sched=sched)
    for _ in run.epochs(4):
        train_one_epoch(run, loader, model, opt)
        run.log(acc=accuracy(model, val_set), train_loss=run.epoch_means()["loss"])
        sched.step()
