"""A late resume, and jobs at ten times the size. Linear growth is 10; 12 allows for noise."""

import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader

import steadyrun as sr
from benchmarks import states
from benchmarks.harness import Result, clock, interleave, reset_peak, resident, scratch, seconds
from tests.support import processes

LINEAR = 12
RAW = "the disk's own raw write and fsync"


class FirstBatch(Exception):
    pass


def first_batch(folder: Path, samples: int) -> float:
    start = time.perf_counter()
    with suppress(FirstBatch), sr.Run(folder) as run:
        for _ in run.steps(DataLoader(range(samples), 32, shuffle=True)):
            taken = time.perf_counter() - start
            raise FirstBatch
    return taken


def late_resume() -> Result:
    def fresh() -> float:
        with scratch() as folder:
            return first_batch(folder, 2_000_000)

    with scratch() as folder:
        with sr.Run(folder) as run:
            for _ in run.steps(DataLoader(range(2_000_000), 32, shuffle=True), steps=50_000):
                pass
        found = interleave({"fresh": fresh, "late": lambda: first_batch(folder, 2_000_000)}, 7)
    return Result("First batch, resuming at 50,000", found["late"], "fresh", found["fresh"], 1.5)


def checkpoints(size: float, tensors: int) -> dict[str, float]:
    objects = states.with_adamw(size, tensors)
    before = resident()
    reset_peak()
    with scratch() as folder:
        resume = partial(states.resume, folder, objects)
        with closing(states.saves(folder, objects)) as saves:
            rounds = [(*next(saves), raw_write(folder / "raw", size)) for _ in range(5)]
        pauses, commits, raws = zip(*rounds[1:], strict=True)
        # Means: Python's full collections fall on only some saves, and a median would drop them.
        found = {"pause": statistics.mean(pauses), "save": statistics.mean(commits)}
        found["memory"] = resident("VmHWM") - before
        found["resume"] = statistics.mean(seconds(resume) for _ in range(3))
        return found | {RAW: statistics.mean(raws)}


def pause_for_many_tensors() -> Result:
    objects = states.with_adamw(2e8, 20_000)

    def async_save() -> float:
        with scratch() as folder:
            start = clock()
            future = dcp.async_save(states.state_dicts(objects), checkpoint_id=folder)
            pause = clock() - start
            future.result()
        return pause

    with scratch() as folder, closing(states.saves(folder, objects)) as saves:
        found = interleave({"ours": lambda: next(saves)[0], "dcp": async_save}, 6)
    return Result("20,000 tensors: pause", found["ours"], "`dcp.async_save`", found["dcp"], 1)


def raw_write(path: Path, size: float) -> float:
    chunk, start = os.urandom(10**7), time.perf_counter()
    with open(path, "wb") as stream:
        stream.writelines(chunk for _ in range(int(size / len(chunk))))
        os.fsync(stream.fileno())
    taken = time.perf_counter() - start
    path.unlink()
    return taken


def logged_steps(steps: int) -> dict[str, float]:
    def job(folder: Path, steps: int) -> None:
        with sr.Run(folder) as run:
            for _ in run.steps(steps=steps):
                run.log(loss=torch.ones(()))

    with scratch() as folder:
        reset_peak()
        found = {"run": seconds(lambda: job(folder, steps))}
        found["resume"] = seconds(lambda: job(folder, steps + 1))
        return found | {"whole memory": resident("VmHWM")}


def many_samples(samples: int) -> dict[str, float]:
    before = resident()
    reset_peak()
    with scratch() as folder:
        return {"first batch": first_batch(folder, samples), "memory": resident("VmHWM") - before}


def grown(name: str, small: Callable, large: Callable) -> Iterator[Result]:
    with processes.reaping():
        rounds = [[processes.start(job).result for job in (small, large)] for _ in range(3)]
    for work in rounds[0][0]:
        tenth, whole = ([pair[side][work] for pair in rounds] for side in (0, 1))
        target = {"whole memory": 1.05, RAW: None}.get(work, LINEAR)
        unit = "MB" if "memory" in work else "s"
        yield Result(f"{name}: {work}", whole, "a tenth", tenth, target, unit)


def measure() -> Iterator[Result]:
    yield late_resume()
    yield from grown("5 GB", partial(checkpoints, 5e8, 252), partial(checkpoints, 5e9, 252))
    yield from grown(
        "20,000 tensors", partial(checkpoints, 2e7, 2000), partial(checkpoints, 2e8, 20_000)
    )
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    yield pause_for_many_tensors()
    yield from grown("A million steps", partial(logged_steps, 10**5), partial(logged_steps, 10**6))
    yield from grown(
        "10 million samples", partial(many_samples, 10**6), partial(many_samples, 10**7)
    )
