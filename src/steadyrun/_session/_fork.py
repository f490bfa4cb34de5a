"""Start a new run from another's checkpoint, by making a copy of it the new run's first."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from steadyrun import console, paths
from steadyrun._format import (
    METRICS,
    Manifest,
    Mark,
    folder_for,
    has_manifest,
    is_run,
    read_manifest,
    verify_checkpoint,
    write_manifest,
)
from steadyrun.checkpoint import Standing, candidates, remove_checkpoint
from steadyrun.errors import CheckpointError, DamagedCheckpointError, FolderError
from steadyrun.metrics import Journal


def source(path: Path) -> Manifest:
    """The intact checkpoint that `fork_from=path` means."""
    for manifest in _candidates(path):
        if manifest.meta is None:
            raise CheckpointError(
                f"fork_from={path} was not saved by a Run, so it has no loop to go on with. To "
                "start from its weights, call sr.load_weights(path, model) before the loop."
            )
        try:
            verify_checkpoint(manifest)
        except DamagedCheckpointError as error:
            console.get_logger().warning("%s", error)
        else:
            return manifest
    raise DamagedCheckpointError(f"fork_from={path} has no intact checkpoint. Choose another.")


def _candidates(path: Path) -> Iterator[Manifest]:
    if has_manifest(path):
        return iter([read_manifest(path)])
    if is_run(path):
        return candidates(path, "last")
    cause = "is neither a run nor a checkpoint" if path.exists() else "does not exist"
    raise FileNotFoundError(
        f"fork_from={path} {cause}. Give a run's folder, or one under its checkpoints/. For "
        "another tool's weights, use sr.load_weights."
    )


def copy(parent: Manifest, run_dir: Path) -> None:
    """Copies, not links: damage to one run must not reach the other."""
    try:
        _copy(parent, run_dir)
    except OSError as error:
        raise FolderError(
            f"Cannot copy {parent.folder} to {run_dir}: {error.strerror}. Free some space or mend "
            "the disk, and run the same command again."
        ) from error


def _copy(parent: Manifest, run_dir: Path) -> None:
    step = parent.run.step
    history, mark = parent.folder.parent.parent / METRICS, parent.run.metrics
    if not Journal(history, mark, step).is_intact:
        if history.exists():  # or else the checkpoint was copied away from its run
            console.warn("%s does not fit that checkpoint, so the fork starts without it.", history)
        mark = Mark()
    if mark.size:
        with open(history, "rb") as stream:
            paths.atomic_write(run_dir / METRICS, stream.read(mark.size))

    folder = folder_for(run_dir, step)
    if folder.exists():
        remove_checkpoint(folder)
    paths.ensure_dir(folder)
    for name in parent.files:
        shutil.copyfile(parent.folder / name, folder / name)
        with open(folder / name, "ab") as stream:
            os.fsync(stream.fileno())
    for level in (folder, folder.parent, run_dir):
        paths.sync_dir(level)
    # An earlier best stays behind in the parent, so it cannot be this run's.
    best = parent.run.best if Standing.of(parent.run).was_best else None
    meta = msgspec.structs.replace(
        parent.run, metrics=mark, best=best, kept=False, finished_early=False, finishing=False
    )
    write_manifest(replace(parent, folder=folder, meta=meta))
