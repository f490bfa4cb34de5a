"""An unattended job that goes round a loss spike by itself."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import steadyrun as sr

SPIKE = 20  # times the recent loss

with sr.Run("runs/spike", save_every=10) as run:
    inputs = torch.randn(1600, 8)
    targets = inputs.sum(dim=1, keepdim=True) + torch.randn(1600, 1) / 2
    targets[1000] = 1e4  # a sensor's glitch
    loader = DataLoader(TensorDataset(inputs, targets), 16)

    model = nn.Linear(8, 1).to(run.device)
    opt = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    recent = {"loss": None}  # tracked, so that a rollback takes it back too
    run.track(model=model, opt=opt, recent=recent)

    for x, y in run.steps(loader):
        loss = nn.functional.mse_loss(model(x.to(run.device)), y.to(run.device))
        loss.backward()
        opt.step()
        opt.zero_grad()
        run.log(loss=loss)

        now = loss.item()
        usual = recent["loss"] or now
        if not now <= SPIKE * usual:  # also true of NaN
            run.rollback(steps=1)
        recent["loss"] = 0.9 * usual + 0.1 * now

    print(f"The recent loss is {recent['loss']:.2f}.")
