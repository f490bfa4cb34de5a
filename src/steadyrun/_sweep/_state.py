"""Where a point stands, from its run and from the note that its worker keeps beside it.

The run alone does not tell: a script can fail before it opens one, or after it has finished.
Reading takes no lock and writes nothing.
"""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from steadyrun import paths
from steadyrun._folder import LOCK, SILENCE, Lock, clean_text, is_alive
from steadyrun._format import checkpoint_folders
from steadyrun._report import DAMAGED, Summary, current_record, summarize
from steadyrun._secrets import hide, hide_command
from steadyrun._sweep._command import same_command
from steadyrun.errors import FolderError

CLAIM = ".sweep"  # in a point's folder; a worker locks this one, and the script's Run the other
OUTPUT = "output.log"
_NOTE = "note.json"


Mark = tuple[str, int]  # the status of a run, and the number of its attempts


class Note(msgspec.Struct):
    status: str = "new"
    failures: int = 0  # so far; tells a sweep that another has tried the point since it began
    error: str | None = None
    unknown_key: bool = False
    run: Mark | None = None  # when the command ended
    command: list[str] = []
    processes: list[dict[str, Any]] = []  # the worker and the command
    sweep: dict[str, Any] = {}  # a local sweep's identity, and the slot

    def write(self, folder: Path) -> None:
        self.command, self.error = hide_command(self.command), self.error and hide(self.error)
        paths.write_json(msgspec.structs.asdict(self), folder / CLAIM / _NOTE)


def look(folder: Path, command: Sequence[str], *, claimed: bool = False) -> Note:
    """The point's note, with its status put right: "new", or one of a run's statuses.

    If the caller has `claimed` the point, the claim's heartbeat is its own and shows nothing.
    """
    note = read_note(folder)
    # A worker that has ended since the first read has written its last word by the second.
    while note.status == "running" and not _is_live(note, None if claimed else folder):
        note, earlier = read_note(folder), note
        if note == earlier:
            note.status, note.run = "killed", None
    if note.status == "running":
        return note
    run = mark(folder)
    if run is None:
        # Only its exit status vouches for a script with no Run, and `echo` exits with 0 too.
        if note.status == "finished" and (
            note.run or (command and not same_command(command, note.command))
        ):
            note.status = "new"
    elif run != note.run and (note.status != "killed" or run[0] != "finished"):
        note.status, note.error = run[0], None
    return note


def mark(folder: Path) -> Mark | None:
    """None if the point has no run."""
    try:
        record = current_record(folder)
        return record["status"], len(record["attempts"])
    except FileNotFoundError:
        return None
    except (FolderError, OSError):
        return DAMAGED, 0  # the script either mends it or says what is wrong


def holds_work(folder: Path) -> bool:
    """A point that failed before its first checkpoint does not, so its command may be mended."""
    if checkpoint_folders(folder):
        return True
    status = look(folder, []).status
    return status == "running" or (status == "finished" and mark(folder) is not None)


def change_command(folder: Path, command: list[str]) -> None:
    """Raises LockedError if a worker has the point."""
    with Lock(folder / CLAIM):
        note = read_note(folder)
        hide_command(note.command)  # to know the old secrets in the output
        note.command = command
        note.write(folder)
        clean_text(folder / OUTPUT)


def summary_or_none(folder: Path) -> Summary | None:
    with suppress(FolderError, OSError):
        return summarize(folder)
    return None


def is_settled(note: Note, failures: int) -> bool:
    """Whether a sweep that began when the point had this many failures is done with it."""
    return note.status == "finished" or (note.status == "failed" and note.failures > failures)


def read_note(folder: Path) -> Note:
    with suppress(OSError, ValueError, RecursionError, msgspec.ValidationError):
        note = msgspec.convert(json.loads((folder / CLAIM / _NOTE).read_bytes()), Note)
        if note.error:  # format 1 hid nothing
            hide_command(note.command)
            note.error = hide(note.error)
        return note
    return Note()


def _is_live(note: Note, folder: Path | None) -> bool:
    alive = [is_alive(process) for process in note.processes]
    if folder is None or None not in alive:
        return any(alive)
    with suppress(OSError):  # on another host
        return time.time() - (folder / CLAIM / LOCK).stat().st_mtime < SILENCE
    return False
