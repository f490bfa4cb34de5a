"""What a stage of `torch.distributed.pipelining` needs to be exact, and properly random."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from steadyrun import seeding


@contextmanager
def steadied(stage: object, *, own_numbers: bool) -> Iterator[None]:
    changes = {"_prepare_forward_infra": _without_a_trace}
    if own_numbers:
        changes["forward_one_chunk"] = _with_own_numbers
    for name, change in changes.items():
        vars(stage)[name] = partial(change, stage, getattr(stage, name))
    try:
        yield
    finally:
        for name in changes:
            vars(stage).pop(name, None)


def _without_a_trace(
    stage: Any, method: Callable[..., object], *args: object, **kwargs: object
) -> object:
    """A stage finds its shapes by a trial pass, which comes in another step after a resume."""
    buffers = [(buffer, buffer.detach().clone()) for buffer in stage.submod.buffers()]
    with seeding.preserved(torch.device(stage.device)):
        result = method(*args, **kwargs)
    for buffer, before in buffers:
        buffer.data.copy_(before)  # unseen by autograd, whose trial pass is yet to come
    return result


def _with_own_numbers(
    stage: Any, method: Callable[..., object], *args: object, **kwargs: object
) -> object:
    """The ranks of a pipeline are seeded alike, but their layers must not drop the same units."""
    device, drawn = torch.device(stage.device), int(torch.randint(2**62, (), device="cpu"))
    with seeding.preserved(device):
        seeding.reseed(seeding.derive("stage", stage.stage_index, drawn), device)
        return method(*args, **kwargs)
