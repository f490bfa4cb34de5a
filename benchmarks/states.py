"""Training states of a given size, and ways to put a Run through its paces with them."""

import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

import steadyrun as sr
from benchmarks.harness import DEVICE


def model_of(size: float, tensors: int) -> nn.ParameterList:
    """A model of `size` bytes, with values that no disk can compress."""
    values = torch.randn(int(size / 4 / tensors), device=DEVICE)
    return nn.ParameterList(values + index for index in range(tensors))


def with_adamw(size: float, tensors: int) -> dict:
    """A model and its two moments, `size` bytes in `tensors` tensors in all."""
    model = model_of(size / 3, tensors // 3)
    opt = torch.optim.AdamW(model.parameters())
    for parameter in model:
        parameter.grad = parameter.detach()
    opt.step()
    opt.zero_grad()
    return {"model": model, "opt": opt}


def state_dicts(objects: dict) -> dict:
    return {name: obj.state_dict() for name, obj in objects.items()}


def saves(folder: Path, objects: dict) -> Iterator[tuple[float, float]]:
    """Each item is one more checkpoint: the loop's pause, and the time until it is committed."""
    with sr.Run(folder, save_every=1, keep=1) as run:
        run.track(**objects)
        asked = None
        for step in run.steps():
            if asked is not None:
                pause = time.perf_counter() - asked
                while not (folder / f"checkpoints/step-{step - 1:08d}/manifest.json").exists():
                    time.sleep(0.002)
                committed = time.perf_counter() - asked
                while len(list((folder / "checkpoints").iterdir())) > 1:  # until it has pruned
                    time.sleep(0.002)
                try:
                    yield pause, committed
                except GeneratorExit:
                    run.finish()
            asked = time.perf_counter()


def resume(folder: Path, objects: dict) -> None:
    with sr.Run(folder) as run:
        run.track(**objects)
        run.restore()


def save_once(folder: Path, objects: dict) -> None:
    with sr.Run(folder) as run:
        run.track(**objects)
        list(run.steps(steps=1))
