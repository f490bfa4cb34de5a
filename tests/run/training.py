"""A small training job with every kind of randomness, and ways to cut it short."""

import contextlib
import json
import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import steadyrun as sr


class Crash(Exception):
    pass


def noise():
    return torch.rand(()).item() + np.random.rand() + random.random()


class Noisy(Dataset):
    def __init__(self, length=10):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.tensor([index, noise(), noise()], dtype=torch.float32)


class NoisyStream(IterableDataset):
    def __init__(self, length=10):
        self.length = length

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        indices = range(self.length)[worker.id :: worker.num_workers] if worker else None
        return (Noisy()[index] for index in (range(self.length) if indices is None else indices))


def shuffled(**options):
    return DataLoader(Noisy(), 3, shuffle=True, **options)


def net():
    return nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.Dropout(0.3), nn.Linear(8, 1))


def train(folder, loader=shuffled, *, hook=None, loop=None, config=None, **options):
    """Three epochs, with a checkpoint at every step. `hook(run)` is called in each."""
    with sr.Run(folder, config, **{"save_every": 1, **options}) as run:
        model = net()
        opt = torch.optim.AdamW(model.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.StepLR(opt, 3, 0.5)
        run.track(model=model, opt=opt, schedule=schedule)
        for batch in run.steps(loader(), **(loop or {"epochs": 3})):
            x = torch.cat([part.view(-1, 3) for part in _tensors(batch)])
            loss = (model(x) - noise()).square().mean()
            loss.backward()
            opt.step()
            opt.zero_grad()
            schedule.step()
            run.log(loss=loss, data=(x * torch.arange(1, len(x) + 1)[:, None]).sum())
            run.log(epoch=run.epoch, start=run.epoch_start, end=run.epoch_end)
            if hook:
                hook(run)
    return run.step


def _tensors(batch):
    return [batch] if torch.is_tensor(batch) else [t for part in batch for t in _tensors(part)]


class At:
    """A hook that acts in one step: it raises `Crash`, or sends this process a signal."""

    def __init__(self, step, signal_number=None):
        self.step, self.signal_number = step, signal_number

    def __call__(self, run):
        if run.step == self.step:
            if self.signal_number is None:
                raise Crash
            os.kill(os.getpid(), self.signal_number)


def kill_at(step):
    return At(step, signal.SIGKILL)


def crash(job, folder, step, *args, **options):
    try:
        job(folder, *args, hook=At(step), **options)
    except Crash:
        return
    raise AssertionError(f"the run never came to step {step}")


def stumble(job, folder, *args, **options):
    """Run `job` to its end one step an attempt, so that it resumes from every step."""
    for step in range(2, 1000):
        with contextlib.suppress(Crash):
            return job(folder, *args, hook=At(step), **options)
    raise AssertionError("the run does not end")


def saved_steps(folder):
    manifests = Path(folder).glob("checkpoints/step-*/manifest.json")
    return sorted(int(path.parent.name.removeprefix("step-")) for path in manifests)


def record(folder):
    return json.loads((Path(folder) / "run.json").read_text())


def column(folder, key):
    return [row[key] for row in sr.read_metrics(folder) if key in row]
