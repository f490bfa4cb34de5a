"""A script to replay. Each word after its folder switches something on."""

import json
import math
import os
import random
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import steadyrun as sr

FOLDER, WORDS = sys.argv[1], set(sys.argv[2:])
IS_REPLAY = "STEADYRUN_PRIVATE_PROBE" in os.environ
BAD = 14  # the step in which things go wrong, unless a sample is to blame
POISONED = int(os.environ.get("POISONED", "-1"))


def sample(index):
    x = torch.arange(4.0).mul(index).sin() + torch.randn(4) / 10
    x[1] = math.nan if index == POISONED else x[1]
    return {
        "x": x,
        "index": index,
        "mask": torch.tensor([0.0, -math.inf if "mask" in WORDS else 0]),
    }


class Samples(Dataset):
    def __len__(self):
        return 160

    def __getitem__(self, index):
        return sample(index)


class Stream(IterableDataset):
    def __iter__(self):
        return map(sample, range(160))


def backwards(samples):
    return torch.utils.data.default_collate(samples[::-1])


class Root(nn.Module):
    shift = 1.0

    def forward(self, x):
        return x + (x * 0 + self.shift).sqrt()  # at 0, finite with a gradient that is not


class Mask(nn.Module):
    def forward(self, x, mask):
        return x + mask


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.root = nn.Linear(4, 8), nn.Dropout(0.1), Root()
        self.head, self.masked = nn.Linear(8, 2), Mask()

    def forward(self, batch):
        scores = self.head(self.root(self.drop(self.first(batch["x"]))))
        return scores.square().mean() + self.masked(scores, batch["mask"]).softmax(1)[:, 0].mean()


def loader(data=None):
    if "stream" in WORDS:
        return DataLoader(Stream(), 4)
    collate = backwards if "collate" in WORDS else None
    workers = int("workers" in WORDS)
    return DataLoader(data or Samples(), 4, True, collate_fn=collate, num_workers=workers)


def train(run, batches, net, model, opt, scaler):
    net.root.shift = 0.0 if "root" in WORDS and run.step == BAD else 1.0
    if not IS_REPLAY:
        with open(f"seen-{sr.dist.get_rank()}", "a") as file:
            print(json.dumps([run.step, [b["index"].tolist() for b in batches]]), file=file)
    began = time.perf_counter()
    for batch, scale in sr.accumulate(batches, model):
        loss = model(batch) * (1000 if "spike" in WORDS and run.step == BAD else 1)
        if "flaky" in WORDS and run.step == BAD - 2:
            loss = loss + random.SystemRandom().random()
        if "raise" in WORDS:
            assert loss.isfinite()
        if "overflow" in WORDS and run.step == 3:
            loss.register_hook(lambda gradient: gradient * math.inf)
        scaler.scale(loss * scale).backward()
        run.log({} if "silent" in WORDS else {"loss": loss})
    scaler.unscale_(opt)
    norm = sr.optim.clip_grad_norm_(model, 1.0)
    scaler.step(opt)
    scaler.update()
    opt.zero_grad()
    run.log({"norm": norm} if WORDS & {"overflow", "norm"} else {})
    run.log({"pace": time.perf_counter() - began} if "clock" in WORDS else {})
    if "heal" in WORDS and IS_REPLAY and run.step == BAD - 1:
        run.rollback(steps=1)
    if "killed" in WORDS and not IS_REPLAY and run.step == BAD:
        sr.load_weights(run.dir, Net())  # waits for the save in the background
        os.kill(os.getpid(), 9)
    if "waits" in WORDS and run.step == BAD + 2:
        sr.load_weights(run.dir, Net())
        Path("waiting").touch()
        while Path("waiting").exists():
            time.sleep(0.05)
    if "short" in WORDS and run.step == 7:
        run.finish()
    return loss.isfinite()


def main(folder):
    sink = lambda row: Path("sink").touch()  # noqa: E731
    config = {"lr": 0.02 if "faster" in WORDS else 0.01}
    allowed = ["lr"] if "allowed" in WORDS else []
    options = {"allow_change": allowed, "fork_from": "parent" if "fork" in WORDS else None}
    with sr.Run(
        folder, config, save_every=5, log_to=[sink] * ("waits" not in WORDS), **options
    ) as run:
        net = model = Net()
        if "fsdp" in WORDS:
            for part in (net.first, net):
                torch.distributed.fsdp.fully_shard(part)
        elif "ranks" in WORDS:
            model = nn.parallel.DistributedDataParallel(net)
        if "compile" in WORDS:
            model = torch.compile(model, backend="eager")
        opt = torch.optim.SGD(model.parameters(), config["lr"], momentum=0.9)
        scaler = torch.amp.GradScaler("cpu", enabled="overflow" in WORDS)
        run.track(model=model, opt=opt, scaler=scaler)
        parts = net, model, opt, scaler
        if "phases" in WORDS:
            for batch in run.steps(loader(), steps=11):
                train(run, [batch], *parts)
            run.log(loss=0.5)
        if "nested" in WORDS:
            data = loader(torch.utils.data.Subset(Samples(), range(100, 124)))
            for _ in run.epochs(3):
                for batch in run.steps(data):
                    train(run, [batch], *parts)
        elif "zipped" in WORDS:
            for pairs in run.steps((loader(), loader()), steps=18, accumulate=2):
                train(run, [batch for pair in pairs for batch in pair], *parts)
        elif "micro" in WORDS:
            for batches in run.steps(loader(), steps=18, microbatches=3):
                train(run, batches, *parts)
        else:
            for batch in run.steps(loader(), steps=18):
                if not train(run, [batch], *parts) and "break" in WORDS:
                    break
        Path("after").touch()


def fork_ranks():
    """What torchrun does, without its seconds of starting up."""
    from tests.support.processes import free_port

    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    children = []
    for rank in "01":
        if not (child := os.fork()):
            os.environ |= {"RANK": rank, "LOCAL_RANK": rank}
            try:
                main(FOLDER)
            finally:
                sys.excepthook(*sys.exc_info())
                os._exit(0)
        children.append(child)
    for child in children:
        os.waitpid(child, 0)


if "ranks" in WORDS and "RANK" not in os.environ:
    fork_ranks()
else:
    if "folds" in WORDS:
        with sr.Run("earlier") as run:
            list(run.steps(steps=2))
    main(FOLDER)
