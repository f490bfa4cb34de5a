"""Whether a run.json that says "running" is right, and what it should say if not."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from steadyrun._folder import _process, _record
from steadyrun._folder._lock import SILENCE
from steadyrun._folder._record import Record


def is_live(record: Record, silence: Callable[[], float]) -> bool:
    """`silence` gives the heartbeat's age in seconds. It is asked only about another host's run."""
    if record["status"] != "running":
        return False
    attempt = record["attempts"][-1] if record["attempts"] else {}
    alive = _process.is_alive(attempt) if type(attempt.get("pid")) is int else None
    return silence() < SILENCE if alive is None else alive


def after_death(record: Record, folder: Path) -> Record:
    """The record of a process that has vanished: failed if a rank left an error, or else killed."""
    if error := _record.first_error(folder):
        return as_ended(record, "failed", error=error)
    return as_ended(record, "killed")


def as_ended(record: Record, status: str, **facts: Any) -> Record:
    """A copy in which the run and its last attempt have this status."""
    attempts = record["attempts"]
    last = [attempt | {"status": status, **facts} for attempt in attempts[-1:]]
    return record | {"status": status, "attempts": attempts[:-1] + last}
