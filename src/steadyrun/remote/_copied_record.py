"""The run.json of a copy, which describes the copy and not its source."""

from __future__ import annotations

from steadyrun.checkpoint._manifest import Manifest
from steadyrun.remote._view import View
from steadyrun.run import _liveness
from steadyrun.run._record import Record


def as_copied(record: Record, source: View, held: dict[int, Manifest]) -> Record:
    """`held` are the checkpoints that the copy has."""
    copied = dict(record)
    if record["status"] == "running":  # and no process is running in the copy
        if source.is_live:
            copied = _liveness.ended(record, "stopped", reason="copied while running")
        else:
            copied = _liveness.after_death(record, source.local)
    newest = max(held, default=None)
    if newest is not None and newest != record["checkpoint"]:
        copied |= {"checkpoint": newest, "step": newest, "best": held[newest].meta["best"]}
        if copied["status"] == "finished":
            copied["status"] = "stopped"
    return copied
