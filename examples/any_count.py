"""The same bits on 1, 2, 3 or 4 processes, also when a run goes from one count to another.

python examples/any_count.py
torchrun --nproc-per-node=3 examples/any_count.py
"""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import steadyrun as sr

with sr.Run("runs/any-count") as run:
    points = torch.randn(500, 2)
    inside = (points.norm(dim=1) < 1.2).long()
    loader = DataLoader(TensorDataset(points, inside), batch_size=16, shuffle=True)

    layers = nn.Linear(2, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2)
    model = nn.Sequential(*layers).to(run.device)  # DDP or FSDP2 would work too
    opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
    run.track(model=model, opt=opt)

    for batches in run.steps(loader, epochs=4, microbatches=4):  # 4 batches over all ranks
        for (x, y), scale in sr.accumulate(batches, model, weights=[len(x) for x, _ in batches]):
            loss = F.cross_entropy(model(x.to(run.device)), y.to(run.device))
            (loss * scale).backward()
            run.log(loss=loss)
        run.log(norm=sr.optim.clip_grad_norm_(model, 1.0))
        opt.step()
        opt.zero_grad()
