"""Two ranks: a 10 ms DDP step against a bare one, and a sharded save against `dcp.save`."""

import itertools
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import steadyrun as sr
from benchmarks import states
from benchmarks.harness import (
    ON_CPUS,
    Result,
    against,
    interleave,
    reset_peak,
    resident,
    scratch,
    seconds,
)
from tests.support.processes import reaping, run_ranks

STEPS, WARM_UP, SIZE = 23, 2, 1e9


def step_times(root: Path) -> dict[str, list[float]]:
    sr.dist.init()
    layers = [nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    opt, x = torch.optim.AdamW(model.parameters()), torch.randn(512, 256)

    def timed(steps: Iterator[int], log: Callable) -> float:
        times = []
        for _ in itertools.islice(steps, STEPS):
            times.append(time.perf_counter())
            loss = (model(x) - x[:, :10]).square().mean()
            loss.backward()
            opt.step()
            opt.zero_grad()
            log(loss=loss)
        return (times[-1] - times[WARM_UP]) / (STEPS - 1 - WARM_UP)

    def with_an_all_reduce() -> Iterator[int]:
        """The least that agreeing over gloo at each step can cost."""
        for step in itertools.count():
            work = torch.distributed.all_reduce(torch.zeros(1), group=side, async_op=True)
            yield step
            work.wait()

    side = torch.distributed.new_group()
    with sr.Run(root / "steps") as run:
        run.track(model=model, opt=opt)
        steps = run.steps()
        trials = {
            "bare DDP": partial(timed, itertools.count(), dict),
            "DDP step": partial(timed, steps, run.log),
            "bare DDP and one async all-reduce": partial(timed, with_an_all_reduce(), dict),
        }
        samples = interleave(trials, 100)  # many short rounds, since the machine's speed drifts
        run.finish()
        list(steps)
    return samples


def sharded_model() -> nn.Module:
    sr.dist.init()
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(2000, 2000, bias=False) for _ in range(int(SIZE / 16e6))))
    fully_shard(model, mesh=init_device_mesh("cpu", (2,))).to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.detach().to_local().uniform_()
    return model


def save_times(root: Path) -> dict[str, list[float]]:
    state = sharded_model().state_dict()

    def together(save: Callable[[Path], object]) -> float:
        if sr.dist.is_main_process():
            shutil.rmtree(root / "saved", ignore_errors=True)
        torch.distributed.barrier()
        return seconds(lambda: save(root / "saved"))

    saves = {
        "`dcp.save`": lambda folder: dcp.save(state, checkpoint_id=folder),
        "Sharded save of 1 GB": lambda folder: sr.checkpoint.save(folder, state),
    }
    return interleave({name: partial(together, save) for name, save in saves.items()}, 7)


def extra_memory(work: Callable, folder: Path) -> float:
    objects = {"model": sharded_model()}
    before = resident()
    reset_peak()
    work(folder, objects)
    return resident("VmHWM") - before


def measure() -> Iterator[Result]:
    on_two = partial(run_ranks, 2, env=ON_CPUS | {"OMP_NUM_THREADS": "1"})
    with scratch() as root, reaping():
        yield from against(on_two(on_one_core, step_times, root)[0], "bare DDP", {"DDP step": 1.05})
        found = on_two(on_one_core, save_times, root)[0]
        yield from against(found, "`dcp.save`", {"Sharded save of 1 GB": 1})
        for name, work, target in (
            ("saving", states.save_once, 1.1),
            ("resuming", states.resume, 0.25),
        ):
            extra = max(on_two(extra_memory, work, root / "run"))
            yield Result(
                f"A rank's extra memory, {name}", [extra], "its shard", [SIZE / 2e6], target, "MB"
            )


def on_one_core(work: Callable, root: Path) -> dict[str, list[float]]:
    torch.set_num_threads(1)
    return work(root)
