"""The README's loop. It kills itself at the step that `KILL_AT` names."""

import os
import signal
import sys

import torch
from torch import nn

import steadyrun as sr


def main():
    cfg = sr.config.load({"name": "straight", "epochs": 3, "optim": {"lr": 0.01}}, sys.argv[1:])

    with sr.Run(f"runs/{cfg.name}", cfg, save_every=2, best="min:loss") as run:
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1)).to(run.device)
        opt = torch.optim.AdamW(model.parameters(), lr=cfg.optim.lr)
        run.track(model=model, opt=opt)

        loader = torch.utils.data.DataLoader(torch.randn(40, 4), 8, shuffle=True, num_workers=1)
        for x in run.steps(loader, epochs=cfg.epochs):
            loss = model(x.to(run.device)).square().mean()
            loss.backward()
            opt.step()
            opt.zero_grad()
            run.log(loss=loss)
            if str(run.step) == os.environ.get("KILL_AT"):
                os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
