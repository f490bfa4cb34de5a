"""The time of a small MLP's step, with a DataLoader and one logged value, against a bare loop.

A shared machine's speed drifts by more than the differences. So in a round each loop has a thread
of its own, and they take turns of a few hundredths of a second.
"""

import logging
import os
import random
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import steadyrun as sr
from benchmarks.harness import DEVICE, Result, against, clock, scratch
from steadyrun import seeding

WARM_UP, SLICE, SLICES, BATCH = 50, 50, 10, 32  # in steps; the last is in samples
STEPS = WARM_UP + SLICE * SLICES + 1
ROUNDS = 30 if DEVICE == "cpu" else 3


class Samples(Dataset):
    """The same data as a TensorDataset, in a class that steadyrun cannot take a short cut for."""

    def __init__(self, x: torch.Tensor, y: torch.Tensor) -> None:
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.x[index], self.y[index]


class Job:
    """Times the steps from inside, so that no framework pays for its start-up."""

    def __init__(self, dataset: Dataset) -> None:
        self.model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(DEVICE)
        self.opt = torch.optim.AdamW(self.model.parameters())
        self.loader = DataLoader(dataset, BATCH, shuffle=True)
        self.seconds, self._steps, self._since = 0.0, 0, None
        self.turn, self.done = threading.Semaphore(0), threading.Semaphore(0)

    def loss(self, batch: list[torch.Tensor]) -> torch.Tensor:
        if self._steps >= WARM_UP and (self._steps - WARM_UP) % SLICE == 0:
            self.seconds += clock() - self._since if self._since else 0
            self.done.release()
            self.turn.acquire()
            self._since = clock()
        self._steps += 1
        return nn.functional.cross_entropy(self.model(batch[0].to(DEVICE)), batch[1].to(DEVICE))

    def step(self, batch: list[torch.Tensor], backward: Callable = torch.Tensor.backward):
        loss = self.loss(batch)
        backward(loss)
        self.opt.step()
        self.opt.zero_grad()
        return loss


def bare(job: Job, folder) -> None:
    for batch in job.loader:
        job.step(batch)


def ours(job: Job, folder) -> None:
    with sr.Run(folder) as run:
        run.track(model=job.model, opt=job.opt)
        for batch in run.steps(job.loader):
            run.log(loss=job.step(batch))


def nested(job: Job, folder) -> None:
    with sr.Run(folder) as run:
        run.track(model=job.model, opt=job.opt)
        for _ in run.epochs(1):
            for batch in run.steps(job.loader):
                run.log(loss=job.step(batch))


def seeded(job: Job, folder) -> None:
    """The least that an exact, logged step must do, with nothing tracked, saved or written."""
    loader, losses = job.loader, []
    for step, indices in enumerate(loader.batch_sampler):
        seeding.reseed(step)
        batch = loader.collate_fn([loader.dataset[index] for index in indices])
        seeding.reseed(step)
        losses.append(job.step(batch).detach().clone())


def ignite(job: Job, folder) -> None:
    from ignite.engine import Engine

    Engine(lambda engine, batch: job.step(batch)).run(job.loader)


def fabric(job: Job, folder) -> None:
    from lightning.fabric import Fabric, loggers

    fabric = Fabric(accelerator=DEVICE, devices=1, loggers=loggers.CSVLogger(folder))
    job.model, job.opt = fabric.setup(job.model, job.opt)
    for batch in fabric.setup_dataloaders(job.loader):
        fabric.log("loss", job.step(batch, fabric.backward))


def accelerate(job: Job, folder) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator()
    job.model, job.opt, loader = accelerator.prepare(job.model, job.opt, job.loader)
    for batch in loader:
        accelerator.log({"loss": job.step(batch, accelerator.backward)})


def trainer(job: Job, folder) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            self.log("loss", loss := job.loss(batch))
            return loss

        def configure_optimizers(self):
            return job.opt

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    quiet = {f"enable_{name}": False for name in ("progress_bar", "checkpointing", "model_summary")}
    logger = lightning.pytorch.loggers.CSVLogger(folder)
    options = {"devices": 1, "max_epochs": 1, "logger": logger, "log_every_n_steps": 1}
    lightning.Trainer(accelerator=DEVICE, **options, **quiet).fit(Module(), job.loader)


def take_turns(loops: dict[str, Callable], dataset: Dataset) -> dict[str, float]:
    """One round: the mean time of each loop's step."""
    jobs = {name: Job(dataset) for name in loops}
    with scratch() as folder, ThreadPoolExecutor(len(loops)) as threads:
        running = []
        for number, (name, job) in enumerate(jobs.items()):
            running.append(threads.submit(loops[name], job, folder / str(number)))
            while not job.done.acquire(timeout=1):
                if running[-1].done():
                    print(f"{name} has failed:", running[-1].exception(), flush=True)
                    os._exit(1)  # the others would wait for their turn for ever
        for _ in range(SLICES):
            for job in random.sample(list(jobs.values()), len(jobs)):
                job.turn.release()
                job.done.acquire()
        for job, thread in zip(jobs.values(), running, strict=True):
            job.turn.release()
            thread.result()
    return {name: job.seconds / (SLICE * SLICES) for name, job in jobs.items()}


def compare(
    loops: dict[str, Callable], dataset: Dataset, rounds: int, peer: tuple = ("bare loop", bare)
) -> Iterator[Result]:
    loops = dict([peer]) | loops
    found = [take_turns(loops, dataset) for _ in range(rounds)]
    targets = {name: {ours: 1.07, nested: 1.02}.get(loop) for name, loop in loops.items()}
    return against({name: [one[name] for one in found] for name in loops}, peer[0], targets)


def measure() -> Iterator[Result]:
    torch.set_num_threads(1)  # a step this small is no faster on more, only noisier
    data = torch.randn(STEPS * BATCH, 64), torch.randint(10, (STEPS * BATCH,))
    warnings.simplefilter("ignore")
    closest = {
        "steadyrun": ours,
        "bare, but seeded and keeping the loss": seeded,
        "Ignite, no logging": ignite,
        "Fabric": fabric,
    }
    yield from compare(closest, Samples(*data), ROUNDS)
    few, shape = max(ROUNDS // 3, 3), {"steadyrun, inside `run.epochs`": nested}
    yield from compare(shape, Samples(*data), few, ("a flat loop", ours))
    others = {"Accelerate, no tracker": accelerate, "Lightning's Trainer": trainer}
    yield from compare(others, Samples(*data), few)
    yield from compare({"steadyrun, on a TensorDataset": ours}, TensorDataset(*data), few)
