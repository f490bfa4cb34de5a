"""All the runs under a folder. This takes no lock, writes nothing and imports no torch."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from steadyrun._format import (
    CHECKPOINTS,
    RECORD,
    is_run,
)
from steadyrun._report._remote import placed, readable
from steadyrun._report._summary import DAMAGED, SEED, Summary, summarize
from steadyrun.errors import FolderError

FIELDS = ("dir", "status", "step", "total_steps", SEED)


def read_runs(root: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """A flat dict for each run at any depth under `root`, ready for `pandas.DataFrame`.

    Each has `dir`, `status`, `step`, `total_steps` and `run.seed`; the config, by dotted key; and
    the last value of each metric, however long ago that was logged. Where names clash, in any of
    the runs, those five come first, then the config: a later one is named `config.KEY` or
    `metrics.KEY` in every row. A run whose run.json cannot be read has the status `"damaged"`.

    >>> import steadyrun as sr
    >>> with sr.Run("runs/a", {"optim": {"lr": 0.1}, "loss": "mse"}) as run:
    ...     for step in run.steps(steps=4):
    ...         run.log(loss=1 / step, acc=step / 8)
    >>> [row] = sr.read_runs("runs")
    >>> row["status"], row["step"], row["optim.lr"], row["acc"], row["loss"], row["metrics.loss"]
    ('finished', 4, 0.1, 0.5, 'mse', 0.25)
    """
    runs = summarize_all(readable(root) if isinstance(root, str) else root)
    values = [run.last_values() for run in runs]
    settings = column_names([key for run in runs for key in run.config], FIELDS, "config")
    taken = {*FIELDS, *settings.values()}
    metrics = column_names([key for last in values for key in last], taken, "metrics")
    return [
        dict(zip(FIELDS, (placed(r.dir), r.status, r.step, r.total_steps, r.seed), strict=True))
        | {settings[key]: value for key, value in r.config.items()}
        | {metrics[key]: value for key, value in last.items()}
        for r, last in zip(runs, values, strict=True)
    ]


def column_names(keys: Collection[str], taken: Collection[str], prefix: str) -> dict[str, str]:
    """A name for each key: itself, or with `prefix` if that is taken."""
    names, used = {key: key for key in keys}, {*taken, *keys}
    for key in [key for key in names if key in taken]:
        while names[key] in used:
            names[key] = f"{prefix}.{names[key]}"
        used.add(names[key])
    return names


def find_runs(root: str | os.PathLike[str]) -> list[Path]:
    """The runs at any depth under `root`, itself included, in order. Hidden folders are skipped."""
    top = Path(root).expanduser()
    if not top.is_dir():
        raise FileNotFoundError(f"There is no folder {top}.")
    found, seen, waiting, links = [], set(), [top], list[Path]()
    while waiting or links:  # links come last, so that a run is known by its real name
        folder = (waiting or links).pop()
        try:
            stat = folder.stat()
            if (stat.st_dev, stat.st_ino) in seen:
                continue
            seen.add((stat.st_dev, stat.st_ino))
            entries = {entry.name: entry for entry in os.scandir(folder)}
            if RECORD in entries or (CHECKPOINTS in entries and is_run(folder)):
                found.append(folder)
                entries.pop(CHECKPOINTS, None)
        except OSError:
            if folder == top:
                raise
            continue  # someone else's, or just deleted
        for name, entry in entries.items():
            with suppress(OSError):  # a link to itself
                if not name.startswith(".") and entry.is_dir():
                    (links if entry.is_symlink() else waiting).append(folder / name)
    return sorted(found)


def summarize_all(root: str | os.PathLike[str]) -> list[Summary]:
    """One damaged run does not hide the others."""
    runs = []
    for folder in find_runs(root):
        try:
            runs.append(summarize(folder))
        except (FolderError, OSError) as error:
            runs.append(Summary(folder, DAMAGED, problem=str(error)))
    return runs
