"""Rank checks. They work before the process group exists, and never import torch."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from steadyrun.dist import _launcher
from steadyrun.errors import UsageError

P = ParamSpec("P")
T = TypeVar("T")


def is_initialized() -> bool:
    """Whether this process belongs to a `torch.distributed` process group.

    >>> is_initialized()
    False
    """
    # The function is missing from builds without torch.distributed, and while torch is imported.
    ask = getattr(sys.modules.get("torch.distributed"), "is_initialized", None)
    return ask is not None and bool(ask())


def get_rank() -> int:
    """This process's global rank, or 0 alone.

    The process group answers if there is one, and torchrun's or srun's variables before that.
    A process that an sbatch script starts without srun is alone, however many tasks the job has.

    >>> get_rank()
    0
    """
    if is_initialized():
        return int(sys.modules["torch.distributed"].get_rank())
    return _launcher.rank() or 0


def get_world_size() -> int:
    """The number of ranks, or 1 alone, by the same rules as `get_rank`.

    >>> get_world_size()
    1
    """
    if is_initialized():
        return int(sys.modules["torch.distributed"].get_world_size())
    return _launcher.world_size() or 1


def is_main_process() -> bool:
    """Whether this is global rank 0.

    >>> is_main_process()
    True
    """
    return get_rank() == 0


def rank_zero_only(function: Callable[P, T]) -> Callable[P, T | None]:
    """Decorate a function to run on rank 0 alone. On other ranks it returns None.

    The rank is checked at each call, so it can decorate at import time.

    >>> @rank_zero_only
    ... def announce(text):
    ...     print(text)
    >>> announce("once")
    once
    """
    if not callable(function):
        raise TypeError(f"rank_zero_only decorates a function, but was given {function!r}.")

    @functools.wraps(function)
    def on_rank_zero(*args: P.args, **kwargs: P.kwargs) -> T | None:
        return function(*args, **kwargs) if is_main_process() else None

    return on_rank_zero


def has_peers(caller: str) -> bool:
    """Whether a collective is called for. Skipping one for want of a group would be wrong."""
    size = get_world_size()
    if size > 1 and not is_initialized():
        raise UsageError(
            f"{caller} was called in one of {size} ranks that have not joined a process group. "
            "Call it inside `with steadyrun.Run(...)`, or after steadyrun.dist.init()."
        )
    return size > 1
