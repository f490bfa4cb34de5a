"""A 1 GB checkpoint of 252 tensors: the pause, a durable save, a load, its bytes and its memory."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import steadyrun as sr
from benchmarks import states
from benchmarks.harness import Result, against, interleave, reset_peak, resident, scratch, seconds
from tests.support import processes

SIZE, TENSORS, ROUNDS = 1e9, 252, 7


def in_scratch(work: Callable[[Path], object]) -> float:
    with scratch() as folder:
        os.sync()  # so that nobody pays for another's dirty pages
        return seconds(lambda: work(folder))


def pauses() -> Iterator[Result]:
    objects = states.with_adamw(SIZE, TENSORS)
    state = states.state_dicts(objects)
    moments = [t for entry in state["opt"]["state"].values() for t in entry.values()]
    tensors = [*state["model"].values(), *moments]
    warm = [torch.zeros(tensor.shape, pin_memory=tensor.is_cuda) for tensor in tensors]

    def copy() -> None:
        for buffer, tensor in zip(warm, tensors, strict=True):
            buffer.copy_(tensor, non_blocking=True)

    def async_save() -> float:
        with scratch() as folder:
            futures = []
            pause = seconds(lambda: futures.append(dcp.async_save(state, checkpoint_id=folder)))
            futures[0].result()
        return pause

    with scratch() as folder, closing(states.saves(folder, objects)) as saves:
        trials = {
            "one copy": partial(seconds, copy),
            "Pause: steadyrun": lambda: next(saves)[0],
            "Pause: `dcp.async_save`": async_save,
            "Pause: `torch.save`": partial(in_scratch, lambda f: torch.save(state, f / "c.pt")),
        }
        samples = interleave(trials, ROUNDS)
    yield from against(samples, "one copy", {"Pause: steadyrun": 1.25})


def durable_saves() -> Iterator[Result]:
    state = states.model_of(SIZE, TENSORS).state_dict()

    def synced(write: Callable[[Path], object], folder: Path) -> None:
        write(folder / "file")
        with open(folder / "file", "ab") as stream:
            os.fsync(stream.fileno())

    def raw(path: Path) -> None:
        with open(path, "wb") as stream:
            for tensor in state.values():
                stream.write(tensor.cpu().numpy())

    saves = {
        "raw write and fsync": partial(synced, raw),
        "Save: steadyrun, hashed": lambda folder: sr.checkpoint.save(folder, state),
        "Save: safetensors and fsync": partial(synced, partial(safetensors.torch.save_file, state)),
        "Save: `dcp.save`": lambda folder: dcp.save(state, checkpoint_id=folder),
        "Save: `torch.save` and fsync": partial(synced, partial(torch.save, state)),
    }
    samples = interleave({name: partial(in_scratch, save) for name, save in saves.items()}, ROUNDS)
    yield from against(samples, "raw write and fsync", {"Save: steadyrun, hashed": 1.15})


def loads() -> Iterator[Result]:
    model = states.model_of(SIZE, TENSORS)
    with scratch() as folder:
        torch.save(model.state_dict(), folder / "c.pt")
        dcp.save(model.state_dict(), checkpoint_id=folder / "dcp")
        sr.checkpoint.save(folder / "ours", model.state_dict())
        states.save_once(folder / "run", {"model": model})
        os.sync()
        into = model.load_state_dict
        work = {
            "`torch.load`": lambda: into(torch.load(folder / "c.pt")),
            "Load: `sr.checkpoint.load`": lambda: into(sr.checkpoint.load(folder / "ours")),
            "Load: a whole resume": lambda: states.resume(folder / "run", {"model": model}),
            "Load: `dcp.load`": lambda: dcp.load(model.state_dict(), checkpoint_id=folder / "dcp"),
            "Load: `torch.load(mmap=True)`": lambda: into(torch.load(folder / "c.pt", mmap=True)),
        }
        samples = interleave({name: partial(seconds, load) for name, load in work.items()}, ROUNDS)
    targets = {"Load: `sr.checkpoint.load`": 0.8, "Load: a whole resume": 0.8}
    yield from against(samples, "`torch.load`", targets)


def frozen_bytes() -> Result:
    model = states.model_of(SIZE / 4, 100)
    for parameter in model[5:]:
        parameter.requires_grad_(False)
    with scratch() as folder, sr.Run(folder, save_every=1, keep=9) as run:
        run.track(model=model)
        for _ in run.steps(steps=6):
            for parameter in model[:5]:
                parameter.data += 1
        seen, written = set(), []
        for checkpoint in sorted((folder / "checkpoints").iterdir()):
            files = [file.stat() for file in checkpoint.iterdir()]
            written.append(sum(file.st_size for file in files if file.st_ino not in seen) / 1e6)
            seen |= {file.st_ino for file in files}
    work = "Bytes of the third and later saves, 95% frozen"
    return Result(work, written[2:], "the first", 4 * written[:1], 0.15, "MB")


def extra_memory(folder: Path, resuming: bool) -> float:
    objects = states.with_adamw(SIZE, TENSORS)
    before = resident()
    if resuming:
        objects["opt"].state.clear()  # a fresh optimizer has no moments yet
    reset_peak()
    (states.resume if resuming else states.save_once)(folder, objects)
    return resident("VmHWM") - before


def memory() -> Iterator[Result]:
    with scratch() as folder, processes.reaping():
        for work, resuming, target in (("saving", False, 1.1), ("resuming", True, 0.25)):
            extra = processes.start(extra_memory, folder, resuming).result
            yield Result(f"Extra memory, {work}", [extra], "the state", [SIZE / 1e6], target, "MB")


def measure() -> Iterator[Result]:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    yield from pauses()
    yield from durable_saves()
    yield from loads()
    yield frozen_bytes()
    yield from memory()
