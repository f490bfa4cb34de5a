"""An argparse script, with loader workers and random augmentation."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import steadyrun as sr


class NoisyPoints(Dataset):
    def __init__(self):
        self.points = torch.randn(256, 8)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        noise = np.random.normal(
            0, 0.1, 8
        )  # a global generator, which the run seeds in workers too
        return self.points[index] + torch.from_numpy(noise).float(), self.points[index]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/denoise"))
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    with sr.Run(args.out, args, allow_change=["out", "epochs", "workers"]) as run:
        loader = DataLoader(NoisyPoints(), 32, shuffle=True, num_workers=args.workers)
        model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 8))
        opt = torch.optim.SGD(model.to(run.device).parameters(), args.lr, momentum=0.9)
        sched = torch.optim.lr_scheduler.StepLR(opt, step_size=2, gamma=0.5)
        run.track(model=model, opt=opt, sched=sched)

        for noisy, clean in run.steps(loader, epochs=args.epochs):
            loss = nn.functional.mse_loss(model(noisy.to(run.device)), clean.to(run.device))
            loss.backward()
            opt.step()
            opt.zero_grad()
            run.log(loss=loss)
            if run.epoch_end:
                sched.step()


if __name__ == "__main__":
    main()
