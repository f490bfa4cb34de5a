"""bf16 autocast with activation checkpointing, dropout and gradient accumulation."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import steadyrun as sr


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Dropout(0.1))
            for _ in range(3)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=False)
        return x


with sr.Run("runs/autocast") as run:
    model = Net().to(run.device)
    opt = torch.optim.AdamW(model.parameters(), 1e-3)
    sched = torch.optim.lr_scheduler.CosineAnnealingLR(opt, T_max=200)
    run.track(model=model, opt=opt, sched=sched)  # with float16, track the GradScaler too

    loader = DataLoader(torch.randn(400, 16), 16, shuffle=True)
    for batches in run.steps(loader, steps=200, accumulate=2):
        for x, scale in sr.accumulate(batches, model):
            x = x.to(run.device)
            with torch.autocast(run.device.type, dtype=torch.bfloat16):
                loss = nn.functional.mse_loss(model(x), x.flip(1))
            (loss * scale).backward()
            run.log(loss=loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        opt.zero_grad()
        sched.step()
