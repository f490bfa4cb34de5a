"""run.json: the format version, the status and each attempt. This module imports no torch."""

from __future__ import annotations

import json
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from steadyrun._format import FORMAT, RECORD
from steadyrun.errors import FolderError

FIRST_ERROR = ".first-error.json"  # left by the first rank to fail, until the leader records it

Record = dict[str, Any]

_DEEPEST = 200  # more than a config may have, and few enough levels to be written again

_FIELDS: dict[str, type | tuple[type, ...]] = {
    "id": str,
    "status": str,
    "step": int,
    "total_steps": (int, type(None)),
    "checkpoint": (int, type(None)),
    "best": (dict, type(None)),
    "seed": int,
    "attempts": list,
}


class DamagedRecordError(FolderError):
    pass


def read_record(folder: Path) -> Record:
    """Raises FileNotFoundError without a run.json, and FolderError for one that cannot be used."""
    path = folder / RECORD
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DamagedRecordError(f"{path} is damaged: it is not valid JSON.") from error
    if not isinstance(record, dict) or type(record.get("format")) is not int:
        raise DamagedRecordError(
            f"{path} is damaged, or not steadyrun's: it has no format version."
        )
    if record["format"] > FORMAT:
        raise FolderError(
            f"{path} has format version {record['format']}, from a newer steadyrun; this one reads "
            f"versions up to {FORMAT}. Upgrade steadyrun."
        )
    for name, kind in _FIELDS.items():
        if name not in record or not isinstance(record[name], kind):
            raise DamagedRecordError(f"{path} is damaged: its {name!r} is missing or wrong.")
    if not all(isinstance(attempt, dict) for attempt in record["attempts"]):
        raise DamagedRecordError(f"{path} is damaged: its 'attempts' are wrong.")
    if not 0 <= (record["checkpoint"] or 0) < 2**63:
        raise DamagedRecordError(f"{path} is damaged: its 'checkpoint' is not a step.")
    if _depth(record) > _DEEPEST:
        raise DamagedRecordError(f"{path} is damaged: it is nested too deeply.")
    return record


def _depth(record: Record) -> int:
    depth, level = 0, list[Any]([record])
    while level:
        items = (node.values() if type(node) is dict else node for node in level)
        depth, level = depth + 1, [x for each in items for x in each if type(x) in (dict, list)]
    return depth


def first_error(folder: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads((folder / FIRST_ERROR).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def timestamp() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")
