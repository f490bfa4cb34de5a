"""A copy of a run as it was at one checkpoint. The run itself is only read, and may be live."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from steadyrun import paths
from steadyrun._format import (
    ABANDONED,
    CHECKPOINTS,
    LOG,
    MANIFEST,
    METRICS,
    RECORD,
    Record,
    folder_for,
    has_manifest,
    verify_checkpoint,
)
from steadyrun.checkpoint import read_step

_ROOM = 256 * 2**20  # for the files that a script keeps in its run's folder, and may read again


def copy_run(run: Path, record: Record, step: int | None, target: Path) -> None:
    """Without a `step`, as it was before its first. Files are copied and never linked."""
    target.mkdir(parents=True)
    if step is not None:
        _copy_checkpoint(run, step, target)
        manifest = read_step(target, step)
        verify_checkpoint(manifest)
        meta = manifest.run
        for other in {*meta.earlier_steps, meta.best.step if meta.best else step} - {step}:
            with suppress(FileNotFoundError):  # the session knows which it cannot do without
                _copy_checkpoint(run, other, target)
        with suppress(FileNotFoundError):  # after the checkpoint, so that it has all of its rows
            shutil.copyfile(run / METRICS, target / METRICS)
    room = _ROOM
    for size, path in sorted(_other_files(run)):
        if (room := room - size) >= 0:
            with suppress(FileNotFoundError, PermissionError):
                (copy := target / path.relative_to(run)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
    paths.write_json({**record, "checkpoint": step, "step": step or 0}, target / RECORD)


def duplicate(copy: Path, target: Path) -> None:
    """For one start of the script. No checkpoint's file is ever changed, so those are shared."""

    def place(source: str, destination: str) -> None:
        if Path(source).is_relative_to(copy / CHECKPOINTS):
            with suppress(OSError):
                return os.link(source, destination)
        shutil.copyfile(source, destination)

    shutil.copytree(copy, target, copy_function=place)


def _copy_checkpoint(run: Path, step: int, target: Path) -> None:
    source, folder = folder_for(run, step), folder_for(target, step)
    if not has_manifest(source):
        raise FileNotFoundError(f"{source} is gone.")
    folder.mkdir(parents=True)
    for name in (*read_step(run, step).files, MANIFEST):
        shutil.copyfile(source / name, folder / name)


def _other_files(run: Path) -> Iterator[tuple[int, Path]]:
    ours = {run / name for name in (ABANDONED, CHECKPOINTS, LOG, METRICS, RECORD)}
    for parent, folders, files in os.walk(run):
        for names in (folders, files):
            names[:] = [n for n in names if not n.startswith(".") and Path(parent, n) not in ours]
        for path in (Path(parent, name) for name in files):
            with suppress(OSError):
                if path.is_file():
                    yield path.stat().st_size, path
