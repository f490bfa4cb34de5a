"""A GAN: two models, two optimizers, and an average of the generator."""

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

import steadyrun as sr


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.LeakyReLU(0.2), nn.Linear(64, outputs))


with sr.Run("runs/gan") as run:
    ring = nn.functional.normalize(torch.randn(1024, 2))
    g, d = mlp(8, 2).to(run.device), mlp(2, 1).to(run.device)
    opt_g = torch.optim.Adam(g.parameters(), 1e-3, betas=(0.5, 0.999))
    opt_d = torch.optim.Adam(d.parameters(), 1e-3, betas=(0.5, 0.999))
    ema = sr.optim.EMA(g, decay=0.99)
    fixed_noise = torch.randn(256, 8, device=run.device)  # seeded by the run, so every start agrees
    run.track(g=g, d=d, opt_g=opt_g, opt_d=opt_d, ema=ema)

    for real in run.steps(DataLoader(ring, 64, shuffle=True), epochs=20):
        fake = g(torch.randn(len(real), 8, device=run.device))
        loss_d = softplus(-d(real.to(run.device))).mean() + softplus(d(fake.detach())).mean()
        opt_d.zero_grad()
        loss_d.backward()
        opt_d.step()
        run.log(loss_d=loss_d)

        if run.every(2):  # two steps of the discriminator for each of the generator
            loss_g = softplus(-d(fake)).mean()
            opt_g.zero_grad()
            loss_g.backward()
            opt_g.step()
            ema.update()
            run.log(loss_g=loss_g)

        if run.epoch_end:
            with ema.applied(), torch.no_grad():
                run.log(radius=g(fixed_noise).norm(dim=1).mean())
