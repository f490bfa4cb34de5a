"""What a run's folder says about it. This takes no lock, writes nothing and imports no torch."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadyrun import config
from steadyrun._folder import LOCK, after_death, is_live
from steadyrun._format import (
    CONFIG,
    METRICS,
    RECORD,
    AttemptRecord,
    BestRecord,
    Failure,
    MirrorRecord,
    Record,
    Rollback,
    is_run,
    read_record,
)
from steadyrun._nested import Tree
from steadyrun._report._remote import history_of
from steadyrun._secrets import hide_settings
from steadyrun.errors import ConfigError, FolderError
from steadyrun.metrics import Row, is_unreadable, last_row, last_values, rows

DAMAGED = "damaged"  # in a listing, the status of a run whose run.json cannot be used
SEED = "run.seed"  # the name of the Run's own seed, among the settings


@dataclass
class Summary:
    dir: Path
    status: str
    step: int | None = None  # the furthest reached; a rerun goes on from `checkpoint`
    total_steps: int | None = None
    checkpoint: int | None = None
    seed: int | None = None
    forked_from: str | None = None  # a checkpoint, by its path from `dir` at the time
    best: BestRecord | None = None
    updated: float | None = None  # when it last wrote, in seconds since the epoch
    attempts: list[AttemptRecord] = field(default_factory=list)
    rollbacks: list[Rollback] = field(default_factory=list)
    mirror: MirrorRecord | None = None
    config: dict[str, Any] = field(default_factory=dict)  # by dotted key
    has_config: bool = False  # false if it could not be read
    problem: str | None = None  # what could not be read

    @property
    def settings(self) -> dict[str, Any]:
        return self.config | {SEED: self.seed}

    @property
    def progress(self) -> float | None:
        if self.status == "finished":
            return 1.0
        if self.step is None or not self.total_steps:
            return None
        return min(max(self.step, 0), self.total_steps) / self.total_steps

    @property
    def error(self) -> Failure | None:
        """What it failed with, if it has."""
        errors = [attempt["error"] for attempt in self.attempts if "error" in attempt]
        return errors[-1] if errors and self.status == "failed" else None

    def last_values(self, keys: Collection[str] | None = None) -> dict[str, float]:
        try:
            return last_values(history_of(self.dir), keys)
        except OSError:
            return {}  # `problem` has said so

    def history(self) -> Iterator[Row]:
        """The rows of its metrics. Damage ends them, and becomes the run's `problem`."""
        try:
            yield from rows(self.dir / METRICS)
        except (FolderError, OSError) as error:
            self.problem = self.problem or str(error)


def summarize(folder: Path) -> Summary:
    """Raises FileNotFoundError if it is no run, and FolderError if run.json cannot be used."""
    record = current_record(folder)
    run = Summary(
        folder,
        record["status"],
        step=record["step"],
        total_steps=record["total_steps"],
        checkpoint=record["checkpoint"],
        seed=record["seed"],
        forked_from=record.get("forked_from"),
        best=record["best"],
        updated=max(_modified(folder / name) for name in (RECORD, METRICS)),
        attempts=record["attempts"],
        mirror=record.get("mirror"),
        rollbacks=record.get("rollbacks", []),
    )
    try:
        run.config, run.has_config = _read_config(folder / CONFIG), True
    except (ConfigError, OSError) as error:
        run.problem = str(error)
    try:
        if (row := last_row(folder / METRICS)) and run.status != "finished":
            run.step = max(record["step"], row["step"])
        if row is None and is_unreadable(folder / METRICS):
            run.problem = f"{folder / METRICS} is damaged: none of its lines is a row of metrics."
    except OSError as error:
        run.problem = str(error)
    return run


def not_a_run(folder: Path) -> FileNotFoundError:
    """The error for a name that should have been a run's, with the run that was likely meant."""
    if not folder.exists():
        return FileNotFoundError(f"There is no folder {folder}.")
    around = (parent for parent in folder.parents if is_run(parent))
    within = (record.parent for record in sorted(folder.glob(f"*/{RECORD}")))
    near = next(within, None) or next(around, None)
    cause = f"it has no {RECORD}" if folder.is_dir() else "it is a file"
    repair = f" Name a run's own folder, such as {near}." if near else ""
    return FileNotFoundError(f"{folder} is not a run: {cause}.{repair}")


def current_record(folder: Path) -> Record:
    """run.json, put right if it says "running" of a process that is gone."""

    def silence() -> float:
        return time.time() - _modified(folder / LOCK)

    record = _read_record(folder)
    # A process that has ended since the first read has written its last word by the second.
    while record["status"] == "running" and not is_live(record, silence):
        record, earlier = _read_record(folder), record
        if repr(record) == repr(earlier):
            return after_death(record, folder)
    return record


def _read_record(folder: Path) -> Record:
    try:
        return read_record(folder)
    except (FileNotFoundError, NotADirectoryError):
        if is_run(folder):
            raise FolderError(
                f"{folder / RECORD} is missing. Rerun the script, which rebuilds it."
            ) from None
        raise not_a_run(folder) from None


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0.0


def _read_config(path: Path) -> Tree:
    # Not `config.load`: a listing must not follow `_base_` to other files.
    stored = hide_settings(config.read_file(path)) if path.exists() else {}
    return {key: _plain(value) for key, value in config.leaves(stored)}


def _plain(value: object) -> object:
    """What JSON can hold, so that one odd config does not end a whole listing."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return repr(value) if isinstance(value, bytes) else value
