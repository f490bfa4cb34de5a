"""Further homes for metrics. None of them can stop training."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from steadyrun import console
from steadyrun.errors import MissingExtraError
from steadyrun.metrics._history import Row
from steadyrun.metrics._outlet import Outlet, Start
from steadyrun.metrics._tensorboard import TensorBoard
from steadyrun.metrics._wandb import Wandb

Sink = str | Callable[[Row], object]

# Each name is also that of a package, and of the extra that brings it.
_BUILT_IN: dict[str, type[Outlet]] = {"tensorboard": TensorBoard, "wandb": Wandb}


def checked_sinks(log_to: Sink | Iterable[Sink]) -> list[Sink]:
    sinks = [log_to] if isinstance(log_to, str) or callable(log_to) else list(log_to)
    for sink in sinks:
        if callable(sink):
            continue
        if not isinstance(sink, str) or sink not in _BUILT_IN:
            raise ValueError(
                f"log_to cannot take {sink!r}. Give 'tensorboard', 'wandb', or a function that "
                "takes a row, such as print."
            )
        # W&B's own output folder, ./wandb, would pass for a package without a file.
        if not getattr(importlib.util.find_spec(sink), "origin", None):
            raise MissingExtraError(
                f"log_to=[{sink!r}] needs a package: pip install {sink}, or install steadyrun with "
                f"its [{sink}] extra."
            )
    return sinks


class Sinks:
    def __init__(self, sinks: list[Sink]) -> None:
        self._functions = [sink for sink in sinks if callable(sink)]
        self._outlets: dict[str, Outlet] = {
            name: kind() for name, kind in _BUILT_IN.items() if name in sinks
        }
        self._warned: set[int] = set()

    def open(self, start: Start) -> None:
        """On a start or a resume, and again after each rollback."""
        for name, outlet in self._outlets.items():
            with self._guard(name):
                outlet.open(start)

    def send(self, rows: list[Row]) -> None:
        for function in self._functions:
            for row in rows:
                with self._guard(function):
                    function(dict(row))
        for name, outlet in self._outlets.items():
            with self._guard(name):
                outlet.send(rows)

    def close(self, error: BaseException | None) -> None:
        for name, outlet in self._outlets.items():
            with self._guard(name):
                outlet.close(error)

    @contextmanager
    def _guard(self, sink: Sink) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if id(sink) not in self._warned:
                self._warned.add(id(sink))
                console.get_logger().warning(
                    "The metrics sink %s failed: %r. Training goes on, and the run's folder keeps "
                    "every row.",
                    getattr(sink, "__qualname__", sink),
                    error,
                )
