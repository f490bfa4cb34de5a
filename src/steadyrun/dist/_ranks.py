"""Rank checks. They work before the process group exists, and never import torch."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from steadyrun.dist import _launcher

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
