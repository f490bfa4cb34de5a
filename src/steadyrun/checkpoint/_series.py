"""A run's checkpoints as a series: which to read, and which to keep.

This module imports no torch.
"""

from __future__ import annotations

import itertools
import shutil
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from steadyrun import console, paths
from steadyrun._format import (
    MANIFEST,
    Manifest,
    Meta,
    checkpoint_folders,
    has_manifest,
    read_manifest,
)
from steadyrun.errors import DamagedCheckpointError

# This process's newest save to each run, so that reading "best" right after it is not stale.
saving: dict[Path, threading.Thread] = {}


class Standing(NamedTuple):
    """What decides whether a checkpoint is kept."""

    step: int
    was_best: bool  # at its own step
    kept: bool

    @classmethod
    def of(cls, meta: Meta) -> Standing:
        best = meta.best
        return cls(meta.step, best is not None and best.step == meta.step, meta.kept)


def candidates(run_dir: Path, at: str | int) -> Iterator[Manifest]:
    """The checkpoints that can serve as `at`, in order of preference. Their tensors are unread."""
    if (thread := saving.get(run_dir.resolve())) is not None:
        thread.join()
    complete = {
        step: folder for step, folder in checkpoint_folders(run_dir).items() if has_manifest(folder)
    }
    listing = ", ".join(map(str, sorted(complete)))
    if not complete:
        raise FileNotFoundError(f"The run in {run_dir} has no checkpoint yet.")
    if at == "last":
        yield from _readable(list(complete.values()))
    elif at == "best":
        best = next(_readable(list(complete.values()))).run.best
        if best is None:
            raise FileNotFoundError(
                f"The run in {run_dir} has no best checkpoint: that needs Run(best='max:KEY') and "
                f"a logged value of KEY. It has checkpoints at steps {listing}."
            )
        if best.step not in complete:
            raise FileNotFoundError(
                f"The best checkpoint of {run_dir}, at step {best.step}, is not there: it was "
                f"deleted, or could not be saved. Choose one of the steps {listing}."
            )
        yield read_manifest(complete[best.step])
    elif isinstance(at, bool) or not str(at).isdecimal():
        raise ValueError(f"at={at!r} is not understood. Use 'last', 'best' or a step.")
    elif int(at) in complete:
        yield read_manifest(complete[int(at)])
    else:
        raise FileNotFoundError(
            f"The run in {run_dir} has no checkpoint at step {at}, only at {listing}."
        )


def _readable(newest_first: list[Path]) -> Iterator[Manifest]:
    for folder in newest_first:
        try:
            yield read_manifest(folder)
        except DamagedCheckpointError as error:
            if folder == newest_first[-1]:
                raise
            console.get_logger("steadyrun").warning("%s Trying the one before it.", error)


def surplus(oldest_first: Sequence[Standing], keep: int) -> list[Standing]:
    """The checkpoints that are not among the newest `keep`, nor the best, nor asked to be kept."""
    best = [standing for standing in oldest_first if standing.was_best][-1:]
    return [old for old in oldest_first[:-keep] if not old.kept and old not in best]


def remove_checkpoint(folder: Path) -> None:
    """Delete a checkpoint or debris, manifest first, so that a kill leaves only debris."""
    if has_manifest(folder):
        (folder / MANIFEST).unlink()
        paths.sync_dir(folder)
    shutil.rmtree(folder)


def set_aside(folder: Path) -> Path:
    """Move a damaged checkpoint out of the series, where its owner can still salvage it."""
    suffixes = itertools.chain([""], (f"-{count}" for count in itertools.count(2)))
    names = (folder.with_name(f"damaged-{folder.name}{suffix}") for suffix in suffixes)
    target = next(name for name in names if not name.exists())
    folder.rename(target)
    paths.sync_dir(folder.parent)
    return target
