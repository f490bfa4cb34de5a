"""A run's checkpoints as a series: which to keep.

This module imports no torch.
"""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from steadyrun import paths
from steadyrun._format import MANIFEST, Manifest, Meta, has_manifest
from steadyrun.checkpoint._choice import open_checkpoint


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
    yield open_checkpoint(run_dir, at)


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
