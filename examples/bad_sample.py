"""Regression on sensor readings, of which one is corrupt. docs/divergence.md mends the run."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import steadyrun as sr

with sr.Run("runs/sensors", save_every=10) as run:
    readings = torch.randn(960, 8)
    targets = readings.sum(dim=1, keepdim=True)
    readings[417, 3] = float("inf")
    loader = DataLoader(TensorDataset(readings, targets), 16, shuffle=True)

    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1)).to(run.device)
    opt = torch.optim.AdamW(model.parameters(), 0.01)
    run.track(model=model, opt=opt)

    for x, y in run.steps(loader):
        loss = nn.functional.mse_loss(model(x.to(run.device)), y.to(run.device))
        loss.backward()
        opt.step()
        opt.zero_grad()
        run.log(loss=loss)
