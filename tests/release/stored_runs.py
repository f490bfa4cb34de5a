"""The scripts behind `format-N/`: runs that a release cut off, and every later one must resume.

`python -m tests.release.stored_runs N` makes the folder, with that format's commit first on
PYTHONPATH. Users have such runs, so a folder is never made again: a new format gets its own.
All numbers are small multiples of powers of two, which every CPU adds and multiplies exactly.
"""

import contextlib
import json
import os
import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import steadyrun as sr
from tests.support import processes

SCORES = [1, 5, 2, 3, 4, 4, 5, 1, 2, 3, 4, 0]  # step 7 ties with step 2, so the best must be known
STOP = 6  # in the middle of the second epoch
RANKS = {"one": 1, "seeded": 1, "ddp": 3, "fsdp": 2, "stream": 1, "stream-ranks": 2}


def home(format):
    return Path(__file__).with_name(f"format-{format}")


def sample(index):
    return 3 * torch.tensor([index, random.randrange(8)], dtype=torch.float32)  # 3 ranks average


class Samples(Dataset):
    def __len__(self):
        return 8 * sr.dist.get_world_size()

    def __getitem__(self, index):
        return sample(index)


class Stream(IterableDataset):
    """Shuffles, and then takes the share of its rank and worker."""

    def __init__(self):
        self.rank, self.ranks = sr.dist.get_rank(), sr.dist.get_world_size()

    def __iter__(self):
        order = random.sample(range(8 * self.ranks), 8 * self.ranks)[self.rank :: self.ranks]
        if worker := get_worker_info():
            order = order[worker.id :: worker.num_workers]
        return map(sample, order)


class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2, bias=False)
        torch.nn.init.zeros_(self.weight)
        self.register_buffer("scale", torch.ones(()), persistent=False)

    def forward(self, x):
        return super().forward(x) * self.scale


class Tally:
    def __init__(self):
        self.stride, self.total = 2, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def train(folder, shape="one", stop_at=None):
    config = {"epochs": 3, "optim": {"lr": 0.5, "momentum": 0.5}}
    if shape == "seeded":
        torch.manual_seed(3)
    seed = {} if shape == "seeded" else {"seed": 7}
    with sr.Run(folder, config, save_every="1h", best="max:score", **seed) as run:
        if shape == "seeded":
            torch.manual_seed(4)
        model = Net()
        if shape == "ddp":
            model = DistributedDataParallel(model)
        elif shape == "fsdp":
            fully_shard(model)
        opt = torch.optim.SGD(model.parameters(), **config["optim"])
        schedule = torch.optim.lr_scheduler.StepLR(opt, 4, 0.5)
        seen, tally = [], Tally()
        run.track(model=model, opt=opt, schedule=schedule, seen=sr.per_rank(seen), tally=tally)
        if shape == "stream-ranks":
            model = DistributedDataParallel(model)

        if shape.startswith("stream"):
            loader = DataLoader(Stream(), 2, num_workers=2 * (shape == "stream"))
        else:
            loader = DataLoader(Samples(), 2, shuffle=True)
        for x in run.steps(loader, epochs=config["epochs"], sharded=shape == "stream-ranks"):
            model(x).sum().backward()
            opt.step()
            opt.zero_grad()
            schedule.step()
            seen += x[:, 0].int().tolist()
            tally.total += tally.stride
            run.log(score=SCORES[run.step - 1], lr=sr.optim.get_lr(opt), tally=tally.total)
            run.log(torch=torch.randint(1000, ()), numpy=np.random.randint(1000))
            run.log(python=random.randrange(1000))
            if run.step == stop_at:
                signal.raise_signal(signal.SIGTERM)
        after = random.randrange(1000)
    weight = sr.load_weights(folder)["weight"].tolist() if sr.dist.is_main_process() else None
    return {"seen": seen, "weight": weight, "after": after, "metrics": sr.read_metrics(folder)}


def until_stopped(folder, shape):
    with contextlib.suppress(sr.Stopped):
        train(folder, shape, STOP)


def launch(shape, fn, folder):
    """What `fn` returns on each of the shape's ranks."""
    if RANKS[shape] == 1:
        return [processes.start(fn, folder, shape).result]
    return processes.run_ranks(RANKS[shape], fn, folder, shape)


def make(format):
    for shape in RANKS:
        target = home(format) / shape
        target.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            ends = launch(shape, train, "uninterrupted")
            (target / "uninterrupted.json").write_text(json.dumps(ends) + "\n")
            launch(shape, until_stopped, "run")
            ignore = shutil.ignore_patterns(".lock", "log.txt")  # both name this machine
            shutil.copytree("run", target / "run", ignore=ignore)
            os.chdir(target)
        record = json.loads((target / "run/run.json").read_text())
        assert record["format"] == format
        record["attempts"][0] |= {"host": "node1", "command": ["python", "train.py"], "git": None}
        sr.paths.write_json(record, target / "run/run.json")


if __name__ == "__main__":
    from tests.release import stored_runs  # under this name, other processes find its functions

    stored_runs.make(int(sys.argv[1]))
