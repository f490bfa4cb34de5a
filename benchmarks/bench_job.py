"""The whole job: the distilgpt2 example, saving its 1 GB often, against never saving.

Every tool runs the example's own step, so that only the saving differs. The time runs from the end
of the warm-up to the end of the last step. Only steadyrun and DCP sync their files.
"""

import itertools
import logging
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import steadyrun as sr
from benchmarks.harness import DEVICE, Result, against, clock, interleave, scratch
from examples import finetune_gpt2 as example

EVERY = 3 if DEVICE == "cpu" else 50  # steps, which is a few seconds on either
WARM_UP, STEPS = EVERY + 1, 3 * EVERY + 1  # two timed saves, after one that is not


class Job:
    def __init__(self) -> None:
        self.cfg = sr.config.load(example.DEFAULTS)
        self.model, self.opt = example.build_model(self.cfg, DEVICE)
        batches = itertools.islice(example.build_loader(self.cfg), self.cfg.accumulate)
        self.batches = [batch.to(DEVICE) for batch in batches]

    def state(self) -> dict:
        return {"model": self.model.state_dict(), "opt": self.opt.state_dict()}

    def time(self, steps: Iterator[int]) -> float:
        ends = []
        for step in steps:
            example.train_step(self.cfg, self.model, self.opt, self.batches, step)
            if step in (WARM_UP, STEPS):
                ends.append(clock())
        return (ends[1] - ends[0]) / (STEPS - WARM_UP)


def saving_with(save: Callable[[int], object]) -> Iterator[int]:
    for step in range(1, STEPS + 1):
        yield step
        if step % EVERY == 0:
            save(step)


def never(job: Job, folder: Path) -> float:
    return job.time(saving_with(int))


def ours(job: Job, folder: Path) -> float:
    with sr.Run(folder, save_every=EVERY, keep=9) as run:
        run.track(model=job.model, opt=job.opt)
        return job.time(run.steps(steps=STEPS))


def torch_save(job: Job, folder: Path) -> float:
    return job.time(saving_with(lambda step: torch.save(job.state(), folder / f"{step}.pt")))


def async_save(job: Job, folder: Path) -> float:
    futures = []

    def save(step: int) -> None:
        for future in futures:
            future.result()
        futures[:] = [dcp.async_save(job.state(), checkpoint_id=folder / str(step))]

    taken = job.time(saving_with(save))
    futures[0].result()
    return taken


def fabric(job: Job, folder: Path) -> float:
    from lightning.fabric import Fabric

    save, state = Fabric(accelerator=DEVICE, devices=1).save, {"model": job.model, "opt": job.opt}
    return job.time(saving_with(lambda step: save(folder / f"{step}.ckpt", state)))


def accelerate(job: Job, folder: Path) -> float:
    from accelerate import Accelerator

    accelerator = Accelerator()
    accelerator.prepare(job.model, job.opt)
    return job.time(saving_with(lambda step: accelerator.save_state(folder / str(step))))


def ignite(job: Job, folder: Path) -> float:
    from ignite.handlers import DiskSaver

    save = DiskSaver(folder)
    return job.time(saving_with(lambda step: save(job.state(), f"{step}.pt")))


def measure() -> Iterator[Result]:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    warnings.filterwarnings("ignore", "The `srun` command is available")
    logging.getLogger("accelerate").setLevel(logging.ERROR)
    job = Job()

    def trial(tool: Callable[[Job, Path], float]) -> float:
        with scratch() as folder:
            return tool(job, folder)

    tools = {
        "never saving": never,
        "steadyrun": ours,
        "`dcp.async_save`": async_save,
        "`torch.save`": torch_save,
        "Lightning (`Fabric.save`)": fabric,
        "Accelerate": accelerate,
        "Ignite": ignite,
    }
    samples = interleave({name: partial(trial, tool) for name, tool in tools.items()}, 3)
    yield from against(samples, "never saving", {})
