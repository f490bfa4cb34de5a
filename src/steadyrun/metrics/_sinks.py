"""Further homes for metrics. None of them can stop training."""

from __future__ import annotations

import importlib.util
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from steadyrun import console
from steadyrun.errors import MissingExtraError
from steadyrun.metrics._history import Row

Sink = str | Callable[[Row], object]


def checked_sinks(log_to: Sink | Iterable[Sink]) -> list[Sink]:
    sinks = [log_to] if isinstance(log_to, str) or callable(log_to) else list(log_to)
    for sink in sinks:
        if sink != "tensorboard" and not callable(sink):
            raise ValueError(
                f"log_to cannot take {sink!r}. Give 'tensorboard', or a function that takes a row, "
                "such as lambda row: wandb.log(row, step=row['step'])."
            )
    if "tensorboard" in sinks and importlib.util.find_spec("tensorboard") is None:
        raise MissingExtraError(
            "log_to=['tensorboard'] needs TensorBoard: pip install tensorboard, or install "
            "steadyrun with its [tensorboard] extra."
        )
    return sinks


def _wait_for_a_later_name(folder: Path) -> None:
    """TensorBoard reads its files by name, which within one second is not the order of writing."""
    second = int(time.time())
    if any(folder.glob(f"events.out.tfevents.{second}.*")):
        time.sleep(max(second + 1 - time.time(), 0))


class Sinks:
    def __init__(self, sinks: list[Sink], run_dir: Path, step: int, row: Row | None) -> None:
        """The run goes on from `step` and its newest `row`; TensorBoard drops what came later."""
        self._functions = [sink for sink in sinks if callable(sink)]
        self._warned: set[int] = set()
        self._board: Any = None
        self._newest: Row = {}
        if "tensorboard" in sinks:
            with self._guard("tensorboard"):
                from torch.utils.tensorboard import SummaryWriter

                _wait_for_a_later_name(run_dir / "tensorboard")
                # `step` itself is drawn anew, since the resume may have wound its row back.
                self._board = SummaryWriter(run_dir / "tensorboard", purge_step=step)
                if row and row["step"] == step:
                    self._draw(row)
                    self._board.flush()

    def send(self, rows: list[Row]) -> None:
        for function in self._functions:
            for row in rows:
                with self._guard(function):
                    function(dict(row))
        if self._board is not None:
            with self._guard("tensorboard"):
                for row in rows:
                    self._draw(row)
                self._board.flush()  # a checkpoint may follow, and these rows would not come again

    def _draw(self, row: Row) -> None:
        step = row["step"]
        if self._newest.get("step") != step:
            self._newest = {}
        is_changed = any(key in self._newest for key in row if key != "step")
        self._newest |= row
        if is_changed:
            from tensorboard.compat.proto import event_pb2  # type: ignore[import-untyped]

            # A value has changed. Only a restart makes TensorBoard forget one, with its whole step.
            restart = event_pb2.Event(session_log={"status": event_pb2.SessionLog.START})
            self._board.file_writer.add_event(restart, step)
            row = self._newest
        for key in row.keys() - {"step"}:
            self._board.add_scalar(key, row[key], step)

    def close(self) -> None:
        if self._board is not None:
            with self._guard("tensorboard"):
                self._board.close()

    @contextmanager
    def _guard(self, sink: Sink) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if id(sink) not in self._warned:
                self._warned.add(id(sink))
                console.get_logger().warning(
                    "The metrics sink %s failed: %r. Training goes on, and so do the tries.",
                    getattr(sink, "__qualname__", sink),
                    error,
                )
