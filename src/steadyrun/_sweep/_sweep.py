"""A sweep's points, each with its folder and where it stands."""

from __future__ import annotations

import shutil
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from steadyrun import paths
from steadyrun._format import RECORD
from steadyrun._sweep import _state
from steadyrun._sweep._file import read_points
from steadyrun._sweep._points import Point


@dataclass(eq=False, slots=True)
class Entry:
    point: Point
    root: Path
    note: _state.Note
    failures: int  # when this sweep began
    job: str | None = None  # its element of a Slurm array

    @property
    def folder(self) -> Path:
        return self.root / self.point.name

    @property
    def status(self) -> str:
        is_queued = self.job and self.note.status not in ("running", "finished")
        return "queued" if is_queued else self.note.status

    @property
    def is_settled(self) -> bool:
        return _state.is_settled(self.note, self.failures)


class Sweep:
    def __init__(self, file: Path, root: Path, command: list[str]) -> None:
        """Read the file and look at each point. This writes nothing."""
        points = read_points(file)
        self.name = file.stem
        self.root = Path(paths.absolute(root))
        self.command = command
        if self.root.exists() and (not self.root.is_dir() or (self.root / RECORD).exists()):
            raise ValueError(
                f"{root} is a {'run' if self.root.is_dir() else 'file'}. Give --dir a folder that "
                "is to hold one run for each point."
            )
        if (encoding := sys.getfilesystemencoding()) != "utf-8" and not all(
            "".join([point.name, *point.arguments]).isascii() for point in points
        ):
            raise ValueError(
                f"{file} holds text that needs UTF-8, but this locale uses {encoding}. "
                "Set PYTHONUTF8=1, and run the command again."
            )
        begun = {path.name for path in self.root.iterdir()} if self.root.exists() else set()
        new = _state.Note()
        self.entries = []
        for point in points:
            note = _state.look(self.root / point.name, command) if point.name in begun else new
            self.entries.append(Entry(point, self.root, note, note.failures))

    def require_program(self) -> None:
        if shutil.which(self.command[0]) is None:
            raise ValueError(
                f"There is no program {self.command[0]!r} to run. End the line with the command, "
                "unquoted, as in `-- python train.py`."
            )

    def refresh(self, entry: Entry) -> None:
        entry.note = _state.look(entry.folder, self.command)

    def counts(self) -> Counter[str]:
        return Counter(entry.status for entry in self.entries)
