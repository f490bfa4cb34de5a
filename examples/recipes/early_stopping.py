"""ReduceLROnPlateau and early stopping, and then the best weights."""

import math

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import steadyrun as sr

PATIENCE = 4

with sr.Run("runs/plateau", best="min:val_loss") as run:
    inputs = torch.randn(192, 8)
    targets = inputs.sum(dim=1, keepdim=True) + torch.randn(192, 1)
    loader = DataLoader(TensorDataset(inputs[:128], targets[:128]), 32, shuffle=True)
    val_x, val_y = inputs[128:].to(run.device), targets[128:].to(run.device)

    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1)).to(run.device)
    opt = torch.optim.Adam(model.parameters(), 0.03)
    sched = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, factor=0.5, patience=1)
    stopping = {"best": math.inf, "bad_epochs": 0}
    run.track(model=model, opt=opt, sched=sched, stopping=stopping)

    for x, y in run.steps(loader, epochs=100):
        loss = nn.functional.mse_loss(model(x.to(run.device)), y.to(run.device))
        loss.backward()
        opt.step()
        opt.zero_grad()
        run.log(loss=loss)

        if run.epoch_end:
            with torch.no_grad():
                val_loss = nn.functional.mse_loss(model(val_x), val_y).item()
            sched.step(val_loss)
            run.log(val_loss=val_loss, lr=opt.param_groups[0]["lr"])
            stopping["bad_epochs"] += 1
            if val_loss < stopping["best"]:
                stopping.update(best=val_loss, bad_epochs=0)
            if stopping["bad_epochs"] >= PATIENCE:
                run.finish()

    sr.load_weights(run.dir, model, at="best")
    print(f"Stopped after {run.epoch} epochs. The best validation loss was {stopping['best']:.3f}.")
