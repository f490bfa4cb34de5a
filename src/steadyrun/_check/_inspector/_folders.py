"""Which of a script's Runs is the one to replay, and the copy that stands in for each."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from steadyrun import dist
from steadyrun._check._replay._copy import copy_run
from steadyrun._check._replay._orders import ReplayOrders
from steadyrun._format import Record, read_record
from steadyrun._tensors import fingerprint
from steadyrun.errors import FolderError, UsageError


def stand_in_for(asked: Path, orders: ReplayOrders) -> Path:
    """The script may ask for the run by another path, as after a move or by a name with a time.

    A finished run that one process trained along with it, such as an earlier fold, is passed.
    """
    wanted, found = read_record(orders.folder), None
    with suppress(OSError, FolderError):
        found = read_record(asked)
    if found is None or found["id"] == wanted["id"]:
        return orders.folder
    if found["status"] != "finished" or not _processes(found) & _processes(wanted):
        raise UsageError(
            f"This script opens {asked}, which holds another run than {orders.run}. Give the "
            f"command that trained that run; or if it is this one, set STEADYRUN_DIR={orders.run}."
        )
    copy = orders.folder.with_name(f"{orders.story}-{fingerprint(str(asked))}")
    if dist.is_main_process() and not copy.exists():
        copy_run(asked, found, found["checkpoint"], copy)
    return copy


def _processes(record: Record) -> set[object]:
    return {(a.get("host"), a.get("pid"), a.get("pid_started")) for a in record["attempts"]}
