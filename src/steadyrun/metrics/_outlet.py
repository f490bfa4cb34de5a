"""What a built-in sink is told of a run."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple, Protocol

from steadyrun._format import Record
from steadyrun._nested import Tree
from steadyrun.metrics._history import Row


class Start(NamedTuple):
    """The history goes on from `step`. Its file may still hold later rows, which come again."""

    dir: Path
    record: Record
    config: Tree  # without secrets
    step: int
    newest: Row | None  # as the checkpoint has it


class Outlet(Protocol):
    def open(self, start: Start) -> None:
        """If this fails, the other calls still come."""

    def send(self, rows: list[Row]) -> None:
        """A row may add to the one before it, or change it."""

    def close(self, error: BaseException | None) -> None: ...
