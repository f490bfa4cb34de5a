"""A rollback may go to before a change that was allowed. That need not be allowed a second time."""

from __future__ import annotations

from typing import Any

from steadyrun._changes import changes_between
from steadyrun._format import Meta, Record
from steadyrun._nested import Tree


def allowed_before(record: Record, newest: Meta, config: Tree) -> list[str]:
    """Names for `allow_change`, while the run stands at the checkpoint that it went back to."""
    rollbacks = record.get("rollbacks")
    if not rollbacks or rollbacks[-1]["to_step"] != newest.step:
        return []
    accepted: dict[str, dict[str, Any]] = {}
    for attempt in record["attempts"]:
        if (attempt.get("from_step") or 0) >= newest.step:
            accepted |= attempt.get("changes", {})
    for change in changes_between(newest.config, config):
        if accepted.get(change.name, {}).get("to") != change.as_json().get("to"):
            accepted.pop(change.name, None)  # a third value is a new change
    return list(accepted)
