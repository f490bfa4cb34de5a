"""The run.json of a copy, which describes the copy and not its source."""

from __future__ import annotations

from steadyrun._folder import Record, after_death, as_ended
from steadyrun._format import Manifest, as_plain
from steadyrun.remote._view import View


def as_copied(record: Record, source: View, held: dict[int, Manifest]) -> Record:
    """`held` are the checkpoints that the copy has."""
    copied = dict(record)
    if record["status"] == "running":  # and no process is running in the copy
        if source.is_live:
            copied = as_ended(record, "stopped", reason="copied while running")
        else:
            copied = after_death(record, source.local)
    newest = max(held, default=None)
    if newest is not None and newest != record["checkpoint"]:
        copied |= {"checkpoint": newest, "step": newest, "best": as_plain(held[newest].run.best)}
        if copied["status"] == "finished":
            copied["status"] = "stopped"
    return copied
