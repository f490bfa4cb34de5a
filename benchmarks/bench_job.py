"""The whole job: the distilgpt2 example, saving its 1 GB often, against never saving.

Every tool runs the example's own step, so that only the saving differs. A round is one save and the
steps up to the next, and lasts until that save is done. Only steadyrun and DCP sync their files.
"""

import itertools
import logging
import os
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import steadyrun as sr
from benchmarks.harness import DEVICE, Result, against, interleave, scratch, seconds
from examples import finetune_gpt2 as example

EVERY = 3 if DEVICE == "cpu" else 50  # steps, which is a few seconds on either
Rounds = Iterator[None]


class Job:
    def __init__(self) -> None:
        self.cfg = sr.config.load(example.DEFAULTS)
        self.model, self.opt = example.build_model(self.cfg, DEVICE)
        batches = itertools.islice(example.build_loader(self.cfg), self.cfg.accumulate)
        self.batches = [batch.to(DEVICE) for batch in batches]
        self.step()  # so that the optimizer has its state

    def state(self) -> dict:
        return {"model": self.model.state_dict(), "opt": self.opt.state_dict()}

    def step(self) -> None:
        example.train_step(self.cfg, self.model, self.opt, self.batches, 1)

    def saving_with(self, save: Callable[[str], object]) -> Rounds:
        for number in itertools.count():
            result = save(f"step-{number}")
            for _ in range(EVERY):
                self.step()
            if hasattr(result, "result"):
                result.result()
            yield


def never(job: Job, folder: Path) -> Rounds:
    return job.saving_with(str)


def ours(job: Job, folder: Path) -> Rounds:
    with sr.Run(folder, save_every=EVERY, keep=99) as run:
        run.track(model=job.model, opt=job.opt)
        for step in run.steps():
            job.step()
            if step % EVERY == 0 and step > EVERY:
                while not (folder / f"checkpoints/step-{step - EVERY:08d}/manifest.json").exists():
                    time.sleep(0.002)
                yield


def torch_save(job: Job, folder: Path) -> Rounds:
    return job.saving_with(lambda name: torch.save(job.state(), folder / name))


def async_save(job: Job, folder: Path) -> Rounds:
    return job.saving_with(lambda name: dcp.async_save(job.state(), checkpoint_id=folder / name))


def fabric(job: Job, folder: Path) -> Rounds:
    from lightning.fabric import Fabric

    save, state = Fabric(accelerator=DEVICE, devices=1).save, {"model": job.model, "opt": job.opt}
    return job.saving_with(lambda name: save(folder / name, state))


def accelerate(job: Job, folder: Path) -> Rounds:
    from accelerate import Accelerator

    accelerator = Accelerator()
    accelerator.prepare(job.model, job.opt)
    return job.saving_with(lambda name: accelerator.save_state(folder / name))


def ignite(job: Job, folder: Path) -> Rounds:
    from ignite.handlers import DiskSaver

    save = DiskSaver(folder)
    return job.saving_with(lambda name: save(job.state(), name))


def one_round(rounds: Rounds, folder: Path) -> float:
    taken = seconds(partial(next, rounds)) / EVERY
    for saved in list(folder.rglob("step-*")):  # so that nobody pays for another's files
        shutil.rmtree(saved) if saved.is_dir() else saved.unlink()
    os.sync()
    return taken


def compare(job: Job, tools: dict[str, Callable], rounds: int) -> dict[str, list[float]]:
    with ExitStack() as stack:
        trials = {}
        for name, tool in {"never saving": never, **tools}.items():
            folder = stack.enter_context(scratch())
            trials[name] = partial(
                one_round, stack.enter_context(closing(tool(job, folder))), folder
            )
        return interleave(trials, rounds)


def measure() -> Iterator[Result]:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    warnings.filterwarnings("ignore", "The `srun` command is available")
    logging.getLogger("accelerate").setLevel(logging.ERROR)
    job, peer = Job(), "`dcp.async_save`"
    samples = compare(job, {"steadyrun": ours, peer: async_save}, 12)
    yield from against(samples, "never saving", {})
    yield Result("steadyrun", samples["steadyrun"], peer, samples[peer], 1)
    others = {
        "`torch.save`": torch_save,
        "Lightning (`Fabric.save`)": fabric,
        "Accelerate": accelerate,
        "Ignite": ignite,
    }
    yield from against(compare(job, others, 2), "never saving", {})
