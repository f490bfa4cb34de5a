"""Whether a run.json that says "running" is right, and what it should say if not."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import cast

from steadyrun._folder import _process
from steadyrun._folder._lock import SILENCE
from steadyrun._format import AttemptRecord, Record, Status, first_error


def is_live(record: Record, silence: Callable[[], float]) -> bool:
    """`silence` gives the heartbeat's age in seconds. It is asked only about another host's run."""
    if record["status"] != "running":
        return False
    alive = _process.is_alive(record["attempts"][-1]) if record["attempts"] else None
    return silence() < SILENCE if alive is None else alive


def after_death(record: Record, folder: Path) -> Record:
    """The record of a process that has vanished: failed if a rank left an error, or else killed."""
    if error := first_error(folder):
        return as_ended(record, "failed", error=error)
    return as_ended(record, "killed")


def as_ended(record: Record, status: Status, **facts: object) -> Record:
    """A copy in which the run and its last attempt have this status."""
    attempts = record["attempts"]
    last = [cast(AttemptRecord, {**each, "status": status, **facts}) for each in attempts[-1:]]
    return {**record, "status": status, "attempts": attempts[:-1] + last}
