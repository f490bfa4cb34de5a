"""What a run's checkpoints are, and whether every byte of them is as it was written."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from steadyrun._format import (
    CHECKPOINTS,
    MANIFEST,
    METRICS,
    RECORD,
    checkpoint_folders,
    folder_for,
    has_manifest,
    is_run,
    read_manifest,
    read_record,
    verify_checkpoint,
)
from steadyrun._report._summary import not_a_run
from steadyrun._threads import in_threads
from steadyrun.errors import CheckpointError, FolderError
from steadyrun.metrics import Journal


@dataclass
class Checkpoint:
    dir: Path
    step: int | None
    status: str  # "complete", or "intact" once rehashed; "incomplete"; or "damaged"
    bytes: int = 0
    kept: bool = False
    problem: str | None = None


def inspect_checkpoints(run_dir: Path, *, rehash: bool) -> list[Checkpoint]:
    """Oldest first. One that a live run prunes meanwhile is left out."""
    folders = checkpoint_folders(run_dir)
    found = in_threads(lambda step: _inspect(folders[step], step, rehash), sorted(folders))
    return [checkpoint for checkpoint in found if checkpoint.dir.exists()]


def verify_run(folder: Path) -> tuple[list[Checkpoint], list[str]]:
    """The checkpoints of a run, or the one in `folder`, and all that is damaged."""
    if has_manifest(folder):
        found, others = [_inspect(folder, None, rehash=True)], []
    elif is_run(folder):
        found = inspect_checkpoints(folder, rehash=True)
        others = [record_problem(folder), _history_problem(folder, found)]
    elif folder.is_dir() and folder.parent.name == CHECKPOINTS:
        raise FileNotFoundError(f"{folder} is not a complete checkpoint: it has no {MANIFEST}.")
    else:
        raise not_a_run(folder)
    return found, [problem for problem in [*(c.problem for c in found), *others] if problem]


def _inspect(folder: Path, step: int | None, rehash: bool) -> Checkpoint:
    try:
        manifest = read_manifest(folder, shards=rehash)
        size = (folder / MANIFEST).stat().st_size
        if rehash:
            verify_checkpoint(manifest)
    except (CheckpointError, FileNotFoundError) as error:
        # The manifest is written last and deleted first.
        if not has_manifest(folder):
            return Checkpoint(folder, step, "incomplete")
        return Checkpoint(folder, step, "damaged", problem=str(error))
    meta = manifest.meta
    step = meta.step if meta and step is None else step
    size += sum(file.size for file in manifest.files.values())
    status = "intact" if rehash else "complete"
    return Checkpoint(folder, step, status, size, meta is not None and meta.kept)


def record_problem(run_dir: Path) -> str | None:
    """Whether run.json is damaged, or names a checkpoint that is gone."""
    try:
        step = read_record(run_dir)["checkpoint"]
        if step is None or has_manifest(newest := folder_for(run_dir, step)):
            return None
        if read_record(run_dir)["checkpoint"] != step:  # a live run has moved on
            return None
    except FileNotFoundError:
        return f"{run_dir / RECORD} is missing."
    except FolderError as error:
        return str(error)
    return f"Checkpoint {newest} was complete, but it or its {MANIFEST} is missing."


def _history_problem(run_dir: Path, found: list[Checkpoint]) -> str | None:
    """The test that a resume would make of metrics.jsonl."""
    for newest in [checkpoint for checkpoint in found if checkpoint.status == "intact"][-1:]:
        with suppress(CheckpointError):  # pruned since
            path, meta = run_dir / METRICS, read_manifest(newest.dir, shards=False).meta
            if meta and not Journal(path, meta.metrics, meta.step).is_intact:
                return f"{path} is missing or damaged: it is not what it was at step {newest.step}."
    return None
