"""A sweep's points, each with its folder and where it stands."""

from __future__ import annotations

import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from steadyrun import paths
from steadyrun._format import RECORD
from steadyrun._secrets import hide_command
from steadyrun._sweep import _state
from steadyrun._sweep._command import same_command, same_script
from steadyrun._sweep._file import read_points
from steadyrun._sweep._points import Point
from steadyrun.errors import LockedError


@dataclass(eq=False, slots=True)
class Entry:
    point: Point
    root: Path
    note: _state.Note
    failures: int  # when this sweep began
    job: str | None = None  # its element of a Slurm array
    open_name: str | None = None  # its folder's, for as long as that has a secret in it

    @property
    def folder(self) -> Path:
        return self.root / (self.open_name or self.point.name)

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
        self._begun = {path.name for path in self.root.iterdir()} if self.root.exists() else set()
        new = _state.Note()
        self.entries = [Entry(point, self.root, new, 0) for point in points]
        for entry in self.entries if self._begun else ():
            if entry.point.name not in self._begun and entry.point.open_name in self._begun:
                entry.open_name = entry.point.open_name
            if entry.folder.name in self._begun:
                self.refresh(entry)
                entry.failures = entry.note.failures

    def refuse_another_command(self) -> None:
        """The results of one command must not pass for another's, or be mixed with them."""
        for folder, note in self._notes():
            if not same_script(self.command, note.command) and _state.holds_work(folder):
                raise ValueError(
                    f"{self.root} holds runs of another command:\n"
                    f"  stored: {shlex.join(hide_command(note.command))}\n"
                    f"  now:    {shlex.join(hide_command(self.command))}\n"
                    "Put it back, or use another --dir. If those runs still count, as after a "
                    "move to torchrun, add --allow-new-command."
                )

    def take_over(self) -> None:
        """Note this command for the runs that are there, and take out the secrets of format 1."""
        for entry in self.entries:
            if entry.open_name and entry.status not in ("running", "queued"):
                entry.folder.rename(self.root / entry.point.name)
                self._begun.add(entry.point.name)
                entry.open_name = None
        shown = hide_command(self.command)
        for folder, note in self._notes():
            # Without a run, it is the command that says whether the point is finished.
            fits = (folder / RECORD).exists() or same_command(self.command, note.command)
            if fits and note.command != shown and note.status != "running":
                with suppress(LockedError):
                    _state.change_command(folder, self.command)

    def _notes(self) -> Iterator[tuple[Path, _state.Note]]:
        """Of every point in the folder, also those of other sweep files."""
        for name in sorted(self._begun):
            if (note := _state.read_note(self.root / name)).command:
                yield self.root / name, note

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
