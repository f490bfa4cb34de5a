"""torch.compile, with dropout and a smaller last batch in each epoch."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import steadyrun as sr

with sr.Run("runs/compiled") as run:
    inputs = torch.randn(200, 8)
    loader = DataLoader(TensorDataset(inputs, inputs.sin()), 32, shuffle=True)
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 8))
    # Left to itself, torch.compile picks kernels by the shapes that this process has met so far,
    # and a resumed process has met others. Either dynamic=True or dynamic=False is exact.
    model = torch.compile(model.to(run.device), dynamic=True)
    opt = torch.optim.AdamW(model.parameters(), 1e-2)
    run.track(model=model, opt=opt)

    for x, y in run.steps(loader, epochs=10):
        loss = nn.functional.mse_loss(model(x.to(run.device)), y.to(run.device))
        loss.backward()
        opt.step()
        opt.zero_grad()
        run.log(loss=loss)
