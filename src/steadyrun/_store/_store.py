"""What is needed of the place where a run lies: to list, get, put and delete files."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

# All that a transfer leaves behind when it is interrupted has a name that starts like this.
TRANSIT = ".transfer"
TURN = ".turn"  # in a folder, its lock makes one step of comparing a file and replacing it

Advance = Callable[[int], object]  # is told of further bytes that have moved
Stretch = tuple[int, int]  # the start and the size of some bytes in a file


class Conflict(Exception):
    """A file is not the version that was to be replaced."""


class Stat(NamedTuple):
    size: int
    modified: int  # whole seconds, since that is all that every store keeps
    is_plain: bool = True  # not a symlink, pipe or device


class Progress(Protocol):
    def begin(self, what: str, size: int) -> None:
        """The next `size` bytes belong to `what`."""

    def advance(self, count: int) -> None:
        """May be called from several threads."""


class Store(Protocol):
    """One run's folder. Names are relative to it, with forward slashes, and are never patterns."""

    address: str
    keeps_times: bool = True  # otherwise a file's time is when it was put
    reads_parts: bool = False  # otherwise `get_part` brings the whole file
    can_be_unmounted: bool = True  # and then looks empty, where a bucket would give an error

    def files(self) -> dict[str, Stat]:
        """Every file at any depth; none if the folder is not there."""

    def stat(self, names: Sequence[str]) -> dict[str, Stat]:
        """As `files`, for those of `names` that are there."""

    def get(self, names: Sequence[str], local: Path, advance: Advance) -> None:
        """Copy files to the same names under `local`, passing over those that are gone."""

    def put(self, names: Sequence[str], local: Path, advance: Advance) -> None:
        """The reverse of `get`. Each file appears whole or not at all."""

    def get_part(
        self, name: str, stretches: Sequence[Stretch], target: Path, advance: Advance
    ) -> None:
        """Copy at least these bytes to the same places in `target`, as far as the file has them."""
        with tempfile.TemporaryDirectory(prefix=TRANSIT, dir=target.parent) as scratch:
            self.get([name], Path(scratch), advance)
            if (whole := Path(scratch, name)).exists():
                os.replace(whole, target)

    def version(self, name: str) -> str | None:
        """A text that changes when the file does, or None if that is not there."""

    def write(self, name: str, source: Path, replacing: str | None) -> str:
        """Make `source` durable as `name`, and return its version.

        Raises Conflict, and changes nothing, unless `name` has the version `replacing` just then.
        """

    def clear_unfinished(self, is_ours: Callable[[str], bool]) -> None:
        """Delete what no listing shows of writes that were cut off, if `is_ours` has their name."""
        return

    def sync(self, names: Sequence[str]) -> None:
        """Make files durable, with the folders that lead to them."""

    def delete(self, names: Sequence[str]) -> None:
        """Delete files, and the subfolders that held nothing else."""

    def now(self) -> float:
        """The time by the clock that stamps its files."""
        return time.time()


def folders_above(names: Sequence[str]) -> list[str]:
    return sorted({folder.as_posix() for name in names for folder in Path(name).parents})


def unwatched(count: int) -> None:
    """The `Advance` for files that are too small to show."""
