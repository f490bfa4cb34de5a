"""Training jobs for several ranks. Each function runs in every rank's process."""

import contextlib
import signal

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import steadyrun as sr
from tests.run.training import At, Crash, Noisy
from tests.support.bits import bits


class Net(nn.Module):
    """Its layers are used in another order than they are defined, and one is large."""

    def __init__(self, sparse=False):
        super().__init__()
        self.head, self.norm, self.wide = (
            nn.Linear(151, 1),
            nn.BatchNorm1d(151),
            nn.Linear(151, 151),
        )
        self.first, self.embedding = nn.Linear(3, 151), nn.Embedding(99, 151, sparse=sparse)

    def forward(self, x):
        hidden = self.first(x) + self.embedding(x[:, 0].long())
        return self.head(nn.functional.dropout(self.norm(self.wide(hidden.tanh())), 0.2))


def ddp(sparse=False, **options):
    return lambda: DistributedDataParallel(Net(sparse), bucket_cap_mb=0.01, **options)


def fsdp(*shape):
    world = sr.dist.get_world_size()
    names = ("replicate", "shard") if shape else None
    mesh = init_device_mesh("cpu", shape or (world,), mesh_dim_names=names)
    model = Net()
    fully_shard(model.wide, mesh=mesh)
    return fully_shard(model, mesh=mesh)


MODELS = {
    "plain": Net,
    "ddp": ddp(),
    "ddp, inner model tracked": ddp(gradient_as_bucket_view=True),
    "ddp, own buffers": ddp(broadcast_buffers=False),
    "ddp, static graph": ddp(static_graph=True),
    "ddp, find unused": ddp(find_unused_parameters=True),
    "ddp, sparse": ddp(sparse=True),
    "fsdp": fsdp,
    "hsdp": lambda: fsdp(2, 2),
}


def train(folder, kind="ddp", *, hook=None, accumulate=None, steps=5, **options):
    """Returns this rank's own final state, which a checkpoint alone would not show."""
    with sr.Run(folder, **{"save_every": 1, **options}) as run:
        model = MODELS[kind]()
        if "sparse" in kind:
            opt = torch.optim.Adagrad(model.parameters())
        else:
            opt = torch.optim.AdamW(model.parameters(), lr=0.01)
        ema = sr.optim.EMA(model, 0.9)
        run.track(model=model.module if "inner" in kind else model, opt=opt, ema=ema)
        loader = DataLoader(Noisy(8 * sr.dist.get_world_size() + 2 * 4), 4, shuffle=True)
        for batch in run.steps(loader, steps=steps, accumulate=accumulate):
            for x, scale in sr.accumulate(batch if accumulate else [batch], model):
                loss = model(x).square().mean()
                (loss * scale).backward()
                run.log(loss=loss)
            opt.step()
            opt.zero_grad()
            ema.update()
            if run.epoch_end:
                with torch.no_grad():
                    run.log(val=model(torch.rand(4, 3)).mean())
            if hook:
                hook(run)
    return local_bits(
        {"model": model.state_dict(), "opt": opt.state_dict(), "ema": ema.state_dict()}
    )


def local_bits(state):
    def local(value):
        if isinstance(value, dict):
            return {key: local(item) for key, item in value.items()}
        return value.to_local() if hasattr(value, "to_local") else value

    return bits(local(state))


def straight_and_stumbling(root, kind, **options):
    """One run left alone, and one that resumes from every step."""
    straight = train(root / "a", kind, **options)
    for step in range(2, 6):
        with contextlib.suppress(Crash):
            train(root / "b", kind, hook=At(step), **options)
        torch.distributed.barrier()
    return straight, train(root / "b", kind, **options)


def ids(folder, loader, *, stop_at=None, loop=None, **options):
    """The batches that this rank gets in one attempt. It stops in good order after `stop_at`."""
    seen = []
    with contextlib.suppress(sr.Stopped), sr.Run(folder, **options) as run:
        for batch in run.steps(loader(), **(loop or {})):
            seen.append(batch.tolist())
            if run.step == stop_at:
                signal.raise_signal(signal.SIGTERM)
    return seen
