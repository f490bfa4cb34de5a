"""The time of a small MLP's step, with a DataLoader and one logged value, against a bare loop."""

import logging
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import steadyrun as sr
from benchmarks.harness import DEVICE, Result, against, interleave, scratch
from steadyrun import seeding

STEPS, WARM_UP, BATCH = 551, 50, 32  # the timed steps include one writing of the metrics
ROUNDS = 20 if DEVICE == "cpu" else 3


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
        self.times: list[float] = []

    def loss(self, batch: list[torch.Tensor]) -> torch.Tensor:
        self.times.append(time.perf_counter())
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


def step_time(loop: Callable, dataset: Dataset) -> float:
    job = Job(dataset)
    with scratch() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loop(job, folder)
    return (job.times[-1] - job.times[WARM_UP]) / (len(job.times) - 1 - WARM_UP)


def compare(loops: dict[str, Callable], dataset: Dataset, rounds: int) -> Iterator[Result]:
    loops = {"bare loop": bare, **loops}
    trials = {name: partial(step_time, loop, dataset) for name, loop in loops.items()}
    targets = {name: 1.07 for name, loop in loops.items() if loop is ours}
    return against(interleave(trials, rounds), "bare loop", targets)


def measure() -> Iterator[Result]:
    torch.set_num_threads(1)  # a step this small is no faster on more, only noisier
    data = torch.randn(STEPS * BATCH, 64), torch.randint(10, (STEPS * BATCH,))
    # A shared machine's speed drifts within a round, so a few percent take many rounds to show.
    closest = {
        "steadyrun": ours,
        "bare, but seeded and keeping the loss": seeded,
        "Ignite, no logging": ignite,
        "Fabric": fabric,
    }
    yield from compare(closest, Samples(*data), 5 * ROUNDS)
    shapes = {"steadyrun, inside run.epochs": nested, "a flat loop": ours}
    trials = {name: partial(step_time, loop, Samples(*data)) for name, loop in shapes.items()}
    yield from against(interleave(trials, 2 * ROUNDS), "a flat loop", dict.fromkeys(shapes, 1.02))
    others = {"Accelerate, no tracker": accelerate, "Lightning's Trainer": trainer}
    yield from compare(others, Samples(*data), ROUNDS)
    yield from compare({"steadyrun, on a TensorDataset": ours}, TensorDataset(*data), ROUNDS)
