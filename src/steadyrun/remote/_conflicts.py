"""Whether a destination may be written to: it is new, or an earlier state of the same run."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable

from steadyrun._folder import LOCK
from steadyrun._format import AFTER, RECORD, AttemptRecord, Manifest, Record, Rollback, digest
from steadyrun._store import TRANSIT, TURN
from steadyrun._wording import abridged
from steadyrun.errors import FolderError, LockedError
from steadyrun.remote._view import View, manifest_of

Attempts = list[AttemptRecord]


def claim_for(record: Record) -> str:
    """The file that says which run a first copy belongs to, until its run.json arrives."""
    return f"{TRANSIT}-{digest(ascii(record['id']).encode())}"


def _layer(manifest: Manifest, *, after: bool) -> list[object]:
    """The state that was saved after the loop, or the rest, wherever in the files it lies."""
    return [
        (rank, name, value)
        for rank, view in {0: manifest.view(0), **manifest.ranks}.items()
        for name, value in (
            *view.state.items(),
            *((key, [piece.hash for piece in entry.pieces]) for key, entry in view.tensors.items()),
        )
        if name.startswith(AFTER) == after
    ]


def refuse(source: View, record: Record, dest: View, *, locked: bool) -> None:
    """Raise unless `dest` loses no work of its own by becoming a copy of `source`.

    Once this process has `locked` it, its heartbeat is this process's own.
    """
    if dest.record is None:
        _refuse_strangers(record, dest)
    elif dest.record["id"] != record["id"]:
        raise FolderError(
            f"{dest.address} holds a different run from {source.address}. Copy to another folder."
        )
    if dest.is_live and not locked:
        raise LockedError(
            f"{dest.address} is in use by a run that is still running. Wait for that to end, stop "
            "it, or copy to another folder."
        )
    cause = _own_rollback(record, dest) or _own_checkpoint(source, record, dest)
    if not cause and not _new_rollbacks(record, dest):
        cause = _own_rows(source, record, dest)
    if cause:
        raise FolderError(
            f"{dest.address} has gone further than {source.address}, or another way: {cause}. "
            "Copy in the other direction, or to another folder."
        )


def _refuse_strangers(record: Record, dest: View) -> None:
    names = sorted({name.partition("/")[0] for name in dest.files} - {LOCK, TRANSIT, TURN})
    if claim_for(record) in names:
        return
    if any(name.startswith(f"{TRANSIT}-") for name in names):
        raise FolderError(
            f"{dest.address} holds an unfinished copy of a different run. Copy to another folder."
        )
    # rsync's temporary name for the claim starts with a dot, and goes on with the real one.
    if others := [name for name in names if not name.startswith(f".{TRANSIT}-")]:
        raise FolderError(
            f"{dest.address} is not a run: it has no {RECORD}, and holds {abridged(others, 3)}. "
            "Name the copy's own folder, which may be new."
        )


def _own_rollback(record: Record, dest: View) -> str | None:
    theirs = dest.record.get("rollbacks", []) if dest.record else []
    own = [one for one in theirs if one not in record.get("rollbacks", [])]
    return f"it has been rolled back to step {own[0]['to_step']}" if own else None


def _new_rollbacks(record: Record, dest: View) -> list[Rollback]:
    """The source's since it was copied, if the copy has not run by itself."""
    theirs = dest.record
    if theirs is None or _shared(theirs["attempts"], record["attempts"]) < len(theirs["attempts"]):
        return []
    return record.get("rollbacks", [])[len(theirs.get("rollbacks", [])) :]


def abandoned(source: View, record: Record, dest: View) -> dict[int, int]:
    """The copy's checkpoints that the source has gone back on, each with its rollback's number."""
    found: dict[int, int] = {}
    count = len(record.get("rollbacks", []))
    for later, rollback in enumerate(reversed(_new_rollbacks(record, dest))):
        found |= {step: count - later for step in dest.steps if step > rollback["to_step"]}
    for step in found.keys() & dest.manifests.keys() & source.manifests.keys():
        if dest.read(manifest_of(step)) == source.read(manifest_of(step)):  # it came since
            del found[step]
    return found


def _own_checkpoint(source: View, record: Record, dest: View) -> str | None:
    reach = max([record["checkpoint"] or 0, *source.steps])
    at_dest = dest.record["attempts"] if dest.record else []
    is_earlier = _shared(at_dest, record["attempts"]) == len(at_dest)
    came_from_source = _provenance(record, dest.record)
    continued = source.matching_marks(dest.manifests)
    given_up = abandoned(source, record, dest)
    for step in (step for step in dest.steps if step not in given_up):
        if step in dest.manifests and step in source.manifests:
            # Their `meta` may differ: a run can mark a checkpoint as kept after it was copied.
            pair = dest.manifests[step], source.manifests[step]
            if _layer(pair[0], after=False) != _layer(pair[1], after=False):
                return f"their checkpoints at step {step} differ"
            old, new = (_layer(manifest, after=True) for manifest in pair)
            if old and old != new and not (new and is_earlier):
                return f"it has a save of its own after step {step}"
        elif step > reach or not came_from_source(step):
            return f"it has a checkpoint of its own at step {step}"
        if dest.has_history_of(step) and step not in continued:
            return f"their metrics up to step {step} differ, or the source's are damaged"
    return None


def _provenance(at_source: Record, at_dest: Record | None) -> Callable[[int], bool]:
    """Whether a checkpoint that cannot be compared, as it is pruned, say, came from the source."""
    if at_dest is None:
        return lambda step: True
    shared = _shared(at_dest["attempts"], at_source["attempts"])
    recorded = at_dest["checkpoint"] or 0
    here, there = _maker(at_dest["attempts"]), _maker(at_source["attempts"])
    # One that run.json does not know of came by a transfer that was interrupted.
    return lambda step: here(step) < shared and (step > recorded or here(step) == there(step))


def _maker(attempts: Attempts) -> Callable[[int], int]:
    """The index of the attempt whose work the history holds at a step; -1 in a fork's parent."""
    starts = [attempt.get("from_step") for attempt in reversed(attempts)]
    earliest = [*itertools.accumulate((s if type(s) is int else math.inf for s in starts), min)]
    earliest.reverse()  # of each attempt and those after it
    return lambda step: bisect.bisect_left(earliest, step) - 1


def _shared(at_dest: Attempts, at_source: Attempts) -> int:
    """How many attempts came before the two records parted."""
    for index, (one, other) in enumerate(zip(at_dest, at_source, strict=False)):
        keys = ["started", "host", "pid"]
        if one.get("ended") and other.get("ended"):
            keys += ["ended", "from_step", "to_step"]
        if any(one.get(key) != other.get(key) for key in keys):
            return index
    return min(len(at_dest), len(at_source))


def _own_rows(source: View, record: Record, dest: View) -> str | None:
    """What came after the last checkpoint, such as a test score that is logged after the loop."""
    at_source, at_dest = record["attempts"], dest.record["attempts"] if dest.record else []
    if _shared(at_dest, at_source) == len(at_dest):
        if not at_dest or len(at_source) > len(at_dest) or source.is_live:
            return None  # the source has resumed or is running, so its last rows are the true ones
        if at_dest[-1].get("ended") and not at_source[-1].get("ended"):
            return "it has ended since the source was copied from it"
    newest = next(iter(dest.manifests), None)
    if newest is not None and not dest.has_history_of(newest):
        return None  # its metrics are damaged, and the source's mend them
    start = 0 if newest is None else dest.manifests[newest].run.metrics.size
    if row := dest.last_row(start):
        twin = source.last_row(start, row["step"]) or {}
        if any(repr(twin.get(key)) != repr(value) for key, value in row.items()):
            return f"it has metrics of its own at step {row['step']}"
    return None
