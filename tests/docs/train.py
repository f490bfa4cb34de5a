"""The reader's `train.py`, on a page that shows none. It has the settings of examples/digits.py."""

import sys

import torch

import steadyrun as sr

DEFAULTS = {"seed": 0, "epochs": 2, "optim": {"lr": 1e-2, "weight_decay": 0.0}}


def train(folder, overrides):
    cfg = sr.config.load(DEFAULTS, overrides)
    with sr.Run(folder, cfg, seed=cfg.seed, save_every=10, best="max:val_acc") as run:
        points = torch.randn(60, 2)
        model = torch.nn.Linear(2, 1)
        opt = torch.optim.AdamW(model.parameters(), **cfg.optim)
        ema = sr.optim.EMA(model)
        run.track(model=model, opt=opt, ema=ema)
        for x in run.steps(torch.utils.data.DataLoader(points, 4), epochs=cfg.epochs):
            loss = model(x).square().mean()
            loss.backward()
            opt.step()
            opt.zero_grad()
            ema.update()
            run.log(loss=loss)
            if run.epoch_end:
                run.log(val_acc=(model(points).abs() < 0.5).float().mean())


def leave_runs():
    """Those that the pages' commands name."""
    train("runs/digits", [])
    train("runs/longer", ["epochs=3"])
    for lr, decay, seed in [(0.1, 0, 0), (0.1, 0, 1), (0.001, 1, 0)]:
        point = [f"optim.lr={lr}", f"optim.weight_decay={decay}", f"seed={seed}"]
        train(f"runs/sweep/{','.join(point)}", point)


if __name__ == "__main__":
    train("runs/digits", sys.argv[1:])
