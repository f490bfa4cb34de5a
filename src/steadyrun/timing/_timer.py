"""Timing blocks and calls."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from steadyrun import dist

P = ParamSpec("P")
R = TypeVar("R")

_DEFERRED = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)


# Both by thread. That needs no lock, which a forked loader worker could inherit as held.
_open: dict[int, list[tuple[Timer, float]]] = {}
_totals: dict[tuple[str, int], float] = {}


class Timer:
    """Time a `with` block or each call of a decorated function, and print the result.

    Timers inside others are indented, in each thread on its own. Only global rank 0 prints,
    unless `rank_zero_only` is False. `sync` waits for the accelerator at both ends, so that queued
    kernels count where they were launched. A timer that is not `enabled` still has `elapsed`, but
    does not print, wait or add to the totals.

    >>> with Timer("step") as timer:  # doctest: +ELLIPSIS
    ...     with Timer("forward"):
    ...         pass
      forward: 0... s
    step: 0... s
    >>> Timer.totals()["step"] >= timer.elapsed > 0
    True
    """

    def __init__(
        self,
        name: str = "",
        enabled: bool = True,
        show_rank: bool = False,
        rank_zero_only: bool = True,
        *,
        sync: bool = False,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be text, but is {name!r}. To decorate, write @Timer().")
        self.name = name
        self.enabled = enabled
        self._show_rank = show_rank
        self._rank_zero_only = rank_zero_only
        self._sync = sync
        self._last = 0.0

    @property
    def elapsed(self) -> float:
        """The seconds so far inside the block; after it, the seconds that it took."""
        starts = [start for timer, start in _open.get(threading.get_ident(), ()) if timer is self]
        return time.perf_counter() - starts[-1] if starts else self._last

    @staticmethod
    def totals(*, reset: bool = False) -> dict[str, float]:
        """The seconds spent under each name in this process. `reset` starts them again."""
        totals: dict[str, float] = {}
        for (name, _), seconds in _totals.copy().items():
            totals[name] = totals.get(name, 0.0) + seconds
        if reset:
            _totals.clear()
        return totals

    def __enter__(self) -> Timer:
        self._wait_for_device()
        _open.setdefault(threading.get_ident(), []).append((self, time.perf_counter()))
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop(self.name)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        if any(is_deferred(function) for is_deferred in _DEFERRED):
            raise TypeError(
                f"A call of {function!r} returns before its body runs, so there is nothing to "
                "time. Put `with Timer():` inside it."
            )

        @functools.wraps(function)
        def timed_function(*args: P.args, **kwargs: P.kwargs) -> R:
            self.__enter__()
            try:
                return function(*args, **kwargs)
            finally:
                self._stop(self.name or getattr(function, "__qualname__", ""))

        return timed_function

    def _stop(self, name: str) -> None:
        # Generators and coroutines may close their timers in any order, and on another thread.
        threads = _open.get(threading.get_ident(), []), *_open.copy().values()
        starts = next(starts for starts in threads if self in dict(starts))
        index = max(i for i, (timer, _) in enumerate(starts) if timer is self)
        _, start = starts.pop(index)
        self._wait_for_device()
        self._last = seconds = time.perf_counter() - start
        if self.enabled:
            depth = sum(timer.enabled for timer, _ in starts[:index])
            self._report(name, seconds, depth)

    def _wait_for_device(self) -> None:
        torch = sys.modules.get("torch")  # if it was never imported, no kernel is queued
        if self.enabled and self._sync and torch and torch.accelerator.is_available():
            torch.accelerator.synchronize()

    def _report(self, name: str, seconds: float, depth: int) -> None:
        key = name, threading.get_ident()
        _totals[key] = _totals.get(key, 0.0) + seconds
        rank = dist.get_rank()
        if rank == 0 or not self._rank_zero_only:
            who = f"[rank {rank}] " if self._show_rank else ""
            line = f"{who}{'  ' * depth}{name or 'elapsed'}: {seconds:.4f} s\n"
            print(line, end="", flush=True)  # one write, so that threads' lines do not mix


def timed(func: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> tuple[R, float]:
    """Call `func`, and return its result and the seconds that it took.

    >>> result, seconds = timed(sorted, [2, 3, 1], reverse=True)
    >>> result
    [3, 2, 1]
    """
    start = time.perf_counter()
    result = func(*args, **kwargs)
    return result, time.perf_counter() - start
