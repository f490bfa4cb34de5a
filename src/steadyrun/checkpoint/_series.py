"""A run's checkpoints as a series: which to keep.

This module imports no torch.
"""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from steadyrun import paths
from steadyrun._format import MANIFEST, Meta, has_manifest


class Standing(NamedTuple):
    """What decides whether a checkpoint is kept."""

    step: int
    best_of: tuple[str, str] | None  # the mode and key by which it was the best, at its own step
    kept: bool  # as asked, or as a finished result

    @classmethod
    def of(cls, meta: Meta) -> Standing:
        scores = [score for score in (meta.best, *meta.earlier_bests) if score is not None]
        best_of = next(((s.mode, s.key) for s in scores if s.step == meta.step), None)
        return cls(meta.step, best_of, meta.kept or meta.phases[-1].ended_by is not None)


def surplus(oldest_first: Sequence[Standing], keep: int, pinned: set[int]) -> list[Standing]:
    """Those that are not among the newest `keep`, nor the best by some key, nor to be kept."""
    bests = {old.best_of: old.step for old in oldest_first if old.best_of is not None}
    needed = pinned | set(bests.values())
    return [old for old in oldest_first[:-keep] if not old.kept and old.step not in needed]


def free_name(wanted: Path) -> Path:
    """`wanted`, or with a number if that is taken."""
    others = (wanted.with_stem(f"{wanted.stem}-{count}") for count in itertools.count(2))
    return next(name for name in itertools.chain([wanted], others) if not name.exists())


def remove_checkpoint(folder: Path) -> None:
    """Delete a checkpoint or debris, manifest first, so that a kill leaves only debris."""
    if has_manifest(folder):
        (folder / MANIFEST).unlink()
        paths.sync_dir(folder)
    shutil.rmtree(folder)
