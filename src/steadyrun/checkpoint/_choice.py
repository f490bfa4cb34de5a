"""Which of a run's checkpoints "last", "best" or a step means: that one, or an error.

This module imports no torch.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec

from steadyrun._format import (
    MANIFEST,
    Manifest,
    Record,
    Score,
    checkpoint_folders,
    damaged,
    folder_for,
    read_manifest,
    read_record,
)
from steadyrun.errors import CheckpointError, DamagedCheckpointError, FolderError

T = TypeVar("T")
_TRIES = 20
_LISTED = 20


class _Writer(Protocol):
    def before_reading(self, at: str | int) -> str | int: ...


# Who in this process writes to each run, so that reading "best" right after a step is not stale.
saving: dict[Path, _Writer] = {}


def open_checkpoint(run_dir: Path, at: str | int) -> Manifest:
    """The manifest of the checkpoint that `at` means. Its tensors are not verified."""
    return use_checkpoint(run_dir, at, lambda manifest: manifest)


def use_checkpoint(run_dir: Path, at: str | int, use: Callable[[Manifest], T]) -> T:
    """Call `use` on the checkpoint that `at` means; again, if a live run prunes that meanwhile."""
    if (save := saving.get(run_dir.resolve())) is not None:
        at = save.before_reading(at)
    for _ in range(_TRIES):
        record = None  # read first, since it names a checkpoint only once that is there
        with suppress(OSError, FolderError):
            record = read_record(run_dir)
        before = _manifests_in(run_dir)
        step = last_step(before, record)
        try:
            step = choose_step(str(run_dir), at, before, record, lambda s: read_step(run_dir, s))
            return use(read_step(run_dir, step))
        except (DamagedCheckpointError, FileNotFoundError) as error:
            if _manifests_in(run_dir) != before:
                continue
            if isinstance(error, FileNotFoundError) or not (others := before.keys() - {step}):
                raise
            raise DamagedCheckpointError(
                f"{error} The run has other checkpoints, at {steps_text(others)}. Ask for one by "
                f"its step or its folder, such as {folder_for(run_dir, max(others))}."
            ) from error.__cause__
    raise CheckpointError(
        f"The run in {run_dir} saved again before a checkpoint of it was read whole, {_TRIES} "
        "times in a row. Let it save less often or keep more, or wait until it has stopped."
    )


def last_step(steps: Collection[int], record: Record | None) -> int | None:
    """The newest of `steps`, unless run.json knows of a later one that has been lost."""
    recorded = None if record is None else record["checkpoint"]
    return max(steps if recorded is None else [*steps, recorded], default=None)


def choose_step(
    place: str,
    at: str | int,
    steps: Collection[int],
    record: Record | None,
    read: Callable[[int], Manifest],
) -> int:
    """The step that `at` means, in a run that has manifests at `steps`. It may be damaged."""
    last = last_step(steps, record)
    if last is None:
        raise FileNotFoundError(f"The run in {place} has no checkpoint yet.")
    if at == "last":
        return last
    if at != "best":
        if int(at) in steps or int(at) == last:
            return int(at)
        raise FileNotFoundError(
            f"The run in {place} has no checkpoint at step {at}, only at {steps_text(steps)}."
        )
    try:
        best = read(last).run.best
    except DamagedCheckpointError:  # an older checkpoint may not know of the best
        if (best := _recorded_best(record, last)) is None:
            raise
    if best is None:
        raise FileNotFoundError(
            f"The run in {place} has no best checkpoint: that needs Run(best='max:KEY') and a "
            f"logged value of KEY. It has checkpoints at {steps_text(steps)}."
        )
    if best.step not in steps and best.step != last:
        raise FileNotFoundError(
            f"The best checkpoint of {place}, at step {best.step}, is not there: it was deleted, "
            f"or could not be saved. There are checkpoints at {steps_text(steps)}."
        )
    return best.step


def read_step(run_dir: Path, step: int, *, shards: bool = True) -> Manifest:
    manifest = read_manifest(folder_for(run_dir, step), shards=shards)
    if manifest.run.step != step:
        raise damaged(manifest.folder, "it is not the checkpoint that its name says")
    return manifest


def steps_text(steps: Collection[int]) -> str:
    newest = ", ".join(map(str, sorted(steps)[-_LISTED:]))
    return f"step{'s' * (len(steps) > 1)} {'..., ' * (len(steps) > _LISTED)}{newest}"


def _recorded_best(record: Record | None, last: int) -> Score | None:
    with suppress(msgspec.ValidationError):
        if record is not None and record["checkpoint"] == last:
            return msgspec.convert(record["best"], Score, strict=False)
    return None


def _manifests_in(run_dir: Path) -> dict[int, tuple[int, int]]:
    """What tells each complete checkpoint from another that takes its place, by step."""
    found = {}
    for step, folder in checkpoint_folders(run_dir).items():
        with suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(folder / MANIFEST)
            found[step] = status.st_ino, status.st_mtime_ns
    return found
