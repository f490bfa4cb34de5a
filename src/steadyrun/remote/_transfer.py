"""Copy a run from one store to another, while it saves and prunes. This imports no torch."""

from __future__ import annotations

import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from steadyrun._folder import clean_folder
from steadyrun._format import MANIFEST, METRICS, RECORD, Record, digest
from steadyrun._store import FolderStore, Progress, Store
from steadyrun.checkpoint import choose_step, steps_text
from steadyrun.errors import DamagedCheckpointError, FolderError
from steadyrun.remote import _conflicts
from steadyrun.remote._destination import Destination
from steadyrun.remote._view import View, folder_of, manifest_of, steps_in

_TRIES = 10


@dataclass
class Outcome:
    copied: list[int] = field(default_factory=list)  # the steps of checkpoints, oldest first
    present: list[int] = field(default_factory=list)  # asked for, and there already
    checkpoint: int | None = None  # the one that the copy resumes from
    problems: list[str] = field(default_factory=list)  # damage at the source
    warnings: list[str] = field(default_factory=list)  # files that were left out


class _Overtaken(Exception):
    """One side has moved on, and what was seen of it no longer holds."""


def transfer(source: Store, dest: Store, at: str | None, progress: Progress) -> Outcome:
    """Copy the whole run or, with `at`, only its "last" or "best" checkpoint, or one step's."""
    if at not in (None, "last", "best") and not str(at).isdecimal():
        raise ValueError(f"--at {at!r} is not understood. Use last, best or a step.")
    _refuse_nesting(source, dest)
    try:
        return _keep_trying(source, dest, at, progress)
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        raise FolderError(
            f"Cannot copy {source.address} to {dest.address}: {error.strerror or error}{place}. "
            "Put that right and repeat the command; what has arrived is kept."
        ) from error


def _keep_trying(source: Store, dest: Store, at: str | None, progress: Progress) -> Outcome:
    with ExitStack() as cleanup:
        if isinstance(dest, FolderStore):
            # A rehearsal, so that a transfer which is refused leaves not even a lock file.
            with tempfile.TemporaryDirectory() as scratch, suppress(_Overtaken):
                _, at_source, record = _look(source, dest, Path(scratch), locked=False)
                _choose(at_source, record, at)
            cleanup.enter_context(dest.claimed())
        for _ in range(_TRIES):
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    return _try(source, dest, at, progress, Path(scratch))
                except _Overtaken:
                    continue
    raise FolderError(
        f"{source.address} deleted its newest checkpoint before that was copied, {_TRIES} times "
        "in a row. Let the run save less often or keep more, or copy it once it has stopped."
    )


def _try(source: Store, dest: Store, at: str | None, progress: Progress, scratch: Path) -> Outcome:
    at_dest, at_source, record = _look(source, dest, scratch, locked=isinstance(dest, FolderStore))
    as_read = {step: digest(at_source.read(manifest_of(step))) for step in at_source.manifests}
    clean_folder(at_source.local, record["attempts"])  # our copies; format 1 may hold secrets
    copy, outcome = Destination(at_dest, at_source, record, progress), Outcome()
    steps = _choose(at_source, record, at)
    if record["checkpoint"] is not None and not steps:
        raise _Overtaken
    if given_up := _conflicts.abandoned(at_source, record, at_dest):
        copy.set_aside(given_up)
        raise _Overtaken
    for step in steps:  # the newest first: it is worth the most, and is pruned last
        try:
            at_source.manifest(step)
            (outcome.copied if copy.add_checkpoint(step) else outcome.present).insert(0, step)
        except DamagedCheckpointError as error:
            now = at_source.manifest_now(step) if step in at_source.manifests else None
            if step in at_source.damage or (now and digest(now) == as_read[step]):
                others = at_source.manifests.keys() - {step} if at is not None else ()
                repair = f" With --at, ask for another: {steps_text(others)}." if others else ""
                outcome.problems.append(f"{error}{repair}")
            elif now is not None or not (outcome.copied or outcome.present):
                raise _Overtaken from None
    if steps and not outcome.copied and not outcome.present:
        return outcome  # without a checkpoint, a copy would look like a run that has just begun
    copy.write_record()
    copy.tidy()
    outcome.warnings = copy.add_others() if at is None else []
    outcome.checkpoint = newest = max(copy.manifests, default=None)
    if newest in at_source.manifests and not at_source.has_history_of(newest):
        outcome.problems.append(
            f"{METRICS} in {source.address} is missing or damaged: it is not what it was at step "
            f"{newest}. Like its source, the copy resumes only with allow_change=['run.metrics']."
        )
    return outcome


def _look(source: Store, dest: Store, scratch: Path, *, locked: bool) -> tuple[View, View, Record]:
    at_dest = View(dest, scratch)  # first, so that it cannot seem to be ahead of its source
    at_source = View(source, scratch)
    # run.json is read a moment after the list is made, and the process is asked for after that.
    for _ in range(_TRIES):
        record = _record_of(at_source)
        recorded = record["checkpoint"] or 0
        lacks_one = recorded > max(at_source.steps, default=0)
        if not lacks_one and (record["status"] != "running" or at_source.is_live):
            break
        earlier, at_source = at_source, View(source, scratch)
        if at_source.read(RECORD) == earlier.read(RECORD):
            if lacks_one and recorded not in at_source.manifests:
                at_source.damage.setdefault(
                    recorded,
                    f"Checkpoint {source.address.rstrip('/')}/{folder_of(recorded)} is damaged: "
                    f"{MANIFEST} is missing.",
                )
            break
    record = _record_of(at_source)
    _conflicts.refuse(at_source, record, at_dest, locked=locked)
    return at_dest, at_source, record


def _record_of(source: View) -> Record:
    if source.record is not None:
        return source.record
    if steps_in(source.files):
        raise FolderError(
            f"{source.address} has no {RECORD}. If it is an unfinished copy, repeat that copy; "
            "otherwise rerun the script, which rebuilds the file."
        )
    if MANIFEST in source.files:
        raise ValueError(
            f"{source.address} is a checkpoint. Name its run's folder, and add --at STEP."
        )
    cause = f"it has no {RECORD}" if source.files else "it is empty or does not exist"
    raise ValueError(f"{source.address} is not a run: {cause}.")


def _choose(source: View, record: Record, at: str | None) -> list[int]:
    """The steps to copy, newest first."""
    steps = source.steps
    if at is None:
        return steps
    if (record["checkpoint"] or 0) > max([0, *steps]):
        raise _Overtaken
    try:
        step = choose_step(source.address, at, steps, record, source.manifest)
    except FileNotFoundError as error:
        if not set(steps_in(source.files)) <= set(steps):
            raise _Overtaken from None  # one was pruned a moment ago, so there may be a new best
        raise ValueError(str(error)) from None
    needed = source.manifests[step].run.earlier_steps if step in source.manifests else []
    return [step, *(earlier for earlier in steps if earlier in needed)]


def _refuse_nesting(source: Store, dest: Store) -> None:
    if isinstance(source, FolderStore) and isinstance(dest, FolderStore):
        one, other = source.root.resolve(), dest.root.resolve()
        if one.is_relative_to(other) or other.is_relative_to(one):
            raise ValueError(
                f"{source.address} and {dest.address} are one folder, or one holds the other. "
                "Name the copy's own folder, beside the run or elsewhere."
            )
