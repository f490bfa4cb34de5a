"""A small conv net on scikit-learn's digits. Kill it whenever you like, and run it again.

python examples/digits.py epochs=30 optim.lr=3e-3
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import steadyrun as sr

DEFAULTS = {"seed": 0, "epochs": 20, "batch_size": 32, "optim": {"lr": 1e-2, "weight_decay": 0.05}}


class Augmented(TensorDataset):
    """Draws from the global generator, like any dataset: steadyrun makes that repeatable."""

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        top, left = torch.randint(3, (2,)).tolist()  # shifts by up to one pixel
        shifted = F.pad(image, (1, 1, 1, 1))[:, top : top + 8, left : left + 8]
        return shifted + 0.05 * torch.randn(1, 8, 8), label


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()
    )


def main():
    cfg = sr.config.load(DEFAULTS, sys.argv[1:])
    torch.set_num_threads(1)  # more only slow a net this small

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    held_out = torch.arange(len(labels)) % 5 == 0  # 360 of the 1,797
    train = DataLoader(
        Augmented(images[~held_out], labels[~held_out]), cfg.batch_size, shuffle=True
    )
    validation = DataLoader(TensorDataset(images[held_out], labels[held_out]), 120)

    with sr.Run("runs/digits", cfg, seed=cfg.seed, save_every=50, best="max:val_acc") as run:
        net = nn.Sequential(block(1, 16), block(16, 32), nn.MaxPool2d(2), block(32, 32))
        net.extend([nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10)]).to(run.device)
        world = sr.dist.get_world_size()
        model = nn.parallel.DistributedDataParallel(net) if world > 1 else net

        decay = cfg.optim.weight_decay  # not for biases and norm gains
        opt = torch.optim.AdamW(sr.optim.build_param_groups(model, decay), lr=cfg.optim.lr)
        steps = sr.schedule.calculate_steps(cfg.epochs, len(train.dataset), world, cfg.batch_size)
        schedule = torch.optim.lr_scheduler.OneCycleLR(opt, cfg.optim.lr, total_steps=steps)
        run.track(model=model, opt=opt, schedule=schedule)

        def is_right(batch):
            x, y = (part.to(run.device) for part in batch)
            return net(x).argmax(1) == y

        for x, y in run.steps(train, epochs=cfg.epochs):
            loss = F.cross_entropy(model(x.to(run.device)), y.to(run.device))
            loss.backward()
            opt.step()
            opt.zero_grad()
            run.log(loss=loss, lr=sr.optim.get_lr(opt))
            schedule.step()

            if run.epoch_end:
                model.eval()
                run.log(val_acc=sr.predict(is_right, validation).float().mean())
                model.train()


if __name__ == "__main__":
    main()
