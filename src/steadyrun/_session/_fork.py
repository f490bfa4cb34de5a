"""Start a new run from another's checkpoint, by making a copy of it the new run's first."""

from __future__ import annotations

import dataclasses
import shutil
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from steadyrun import console, paths
from steadyrun._format import (
    METRICS,
    Manifest,
    Mark,
    Meta,
    folder_for,
    has_manifest,
    is_run,
    read_manifest,
    read_record,
    verify_checkpoint,
    write_manifest,
)
from steadyrun.checkpoint import committed, open_checkpoint, remove_checkpoint, use_checkpoint
from steadyrun.errors import CheckpointError, FolderError, SteadyrunError
from steadyrun.metrics import Journal


def is_due(run_dir: Path) -> bool:
    """Whether the folder has no checkpoint yet, or only some from a copy that was cut short."""
    with suppress(OSError, SteadyrunError):
        record = read_record(run_dir)
        if record["checkpoint"] is not None or "forked_from" in record:
            return record["checkpoint"] is None
    return not committed(run_dir, None)


def source(path: Path) -> Manifest:
    """The intact checkpoint that `fork_from=path` means."""
    if not has_manifest(path) and not is_run(path):
        cause = "is neither a run nor a checkpoint" if path.exists() else "does not exist"
        raise FileNotFoundError(
            f"fork_from={path} {cause}. Give a run's folder, or one under its checkpoints/. For "
            "another tool's weights, use sr.load_weights."
        )

    def verified(manifest: Manifest) -> Manifest:
        if manifest.meta is None:
            raise CheckpointError(
                f"fork_from={path} was not saved by a Run, so it has no loop to go on with. To "
                "start from its weights, call sr.load_weights(path, model) before the loop."
            )
        verify_checkpoint(manifest)
        return manifest

    return (
        verified(read_manifest(path))
        if has_manifest(path)
        else use_checkpoint(path, "last", verified)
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

    # The ends of earlier phases come along, for the code between the loops. The newest goes last:
    # run.json names it only then, and until then a rerun copies again.
    meta = parent.run
    for end in meta.earlier_steps:
        if has_manifest(folder := parent.folder.with_name(folder_for(run_dir, end).name)):
            earlier = read_manifest(folder)
            _copy_files(earlier, run_dir, replace(earlier.run, best=None, earlier_bests=[]))
    # An earlier best stays behind in the parent, so it cannot be this run's.
    best = meta.best if meta.best and meta.best.step == step else None
    *phases, last = meta.phases
    phases.append(last if _has_a_next_phase(parent) else replace(last, ended_by=None))
    fields: dict[str, object] = {
        "metrics": mark,
        "best": best,
        "earlier_bests": [],
        "kept": False,
        "finishing": False,
    }
    _copy_files(parent, run_dir, replace(meta, phases=phases, **fields))


def _has_a_next_phase(parent: Manifest) -> bool:
    """If not, a fork takes up a loop that the script had ended early."""
    with suppress(OSError, SteadyrunError):
        newest = open_checkpoint(parent.folder.parents[1], "last")
        return len(newest.run.phases) > len(parent.run.phases)
    return False


def _copy_files(source: Manifest, run_dir: Path, meta: Meta) -> None:
    folder = folder_for(run_dir, meta.step)
    if folder.exists():
        remove_checkpoint(folder)
    paths.ensure_dir(folder)
    for name in source.files:
        shutil.copyfile(source.folder / name, folder / name)
        paths.sync_file(folder / name)
    for level in (folder, folder.parent, run_dir):
        paths.sync_dir(level)
    write_manifest(dataclasses.replace(source, folder=folder, meta=meta))
