"""The way of a metric: from `run.log` on any rank to the leader's file, sinks and display."""

from __future__ import annotations

import difflib
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from steadyrun import console
from steadyrun._changes import is_allowed
from steadyrun._format import (
    METRICS,
    Mark,
    Meta,
    folder_for,
    has_manifest,
    read_manifest,
    write_manifest,
)
from steadyrun._session._options import Options
from steadyrun.dist import Team
from steadyrun.errors import CheckpointError, FolderError
from steadyrun.metrics import Journal, Pending, Row, Sinks, averaged


class Reporter:
    def __init__(self, run_dir: Path, options: Options, team: Team) -> None:
        self._run_dir, self._options, self._team = run_dir, options, team
        self.pending = Pending()
        self.best = options.best and replace(options.best)
        self.best_was_logged = False
        self.is_open = False
        self._journal: Journal | None = None
        self._saved_mark: Mark | None = None  # the one that the newest checkpoint holds
        self._sinks: Sinks | None = None
        self._keys: set[str] = set()

    def open(self, meta: Meta | None) -> None:
        """Go on with the history from the checkpoint with this `meta`, or from nothing."""
        self._team.on_leader(lambda: self._open_on_leader(meta))
        if meta is not None and self.best is not None:
            self.best.load(meta.best)
            self.best_was_logged = meta.best_logged == self.best.key
        self.is_open = True

    def _open_on_leader(self, meta: Meta | None) -> None:
        path = self._run_dir / METRICS
        mark, step = (Mark(), 0) if meta is None else (meta.metrics, meta.step)
        try:
            journal = Journal(path, mark, -1 if meta is None else step)
            self._journal = journal if journal.is_intact else self._salvage(path, mark, step)
        except OSError as error:
            raise FolderError(
                f"Cannot go on with {path}: {error.strerror}. Mend the disk, and run the same "
                "command again."
            ) from error
        if self._journal.replaces_row:
            console.warn(
                "The row of step %d in %s is put back as the checkpoint has it. It was altered, or "
                "logged to by an attempt that did not end well.",
                step,
                path,
            )
        self._saved_mark = mark
        self._sinks = Sinks(self._options.log_to, self._run_dir, step, self._journal.newest)

    def _salvage(self, path: Path, mark: Mark, step: int) -> Journal:
        damage = f"{path} is missing or damaged: it is not what it was at step {step}."
        if not is_allowed("run.metrics", self._options.allow_change):
            raise FolderError(
                f"{damage} The checkpoint is intact. Restore the file from a copy, or go on "
                "with the rows that can still be read, with allow_change=['run.metrics']."
            )
        console.warn("%s Going on with the rows that can still be read.", damage)
        return Journal.salvage(path, mark, step)

    def rewind(self) -> None:
        """Drop the rows that came after the checkpoint."""
        if self._journal is not None:
            self._journal.add([])

    def flush(self, *, wait: bool = True) -> list[Row]:
        """On every rank. The leader gets the new rows, or without `wait`, those of last time."""
        values = self.pending.take(wait=wait)
        by_rank = self._team.collect(values) if self._team.connected else [values]
        if self._journal is None or self._sinks is None:
            return []
        rows = averaged(by_rank)
        self._sinks.send(self._journal.add(rows))
        if self.best is not None and not self.best_was_logged:
            new_keys = {key for row in rows for key in row} - self._keys - {"step"}
            self._keys |= new_keys
            if self.best.key not in self._keys and (near := self._near_best(new_keys, 0.8)):
                console.warn("The best key %r has not been logged so far.%s", self.best.key, near)
        return rows

    def meta(self) -> dict[str, Any]:
        """For a checkpoint, just after `flush`."""
        self._saved_mark = None if self._journal is None else self._journal.mark()
        return {
            "metrics": self._saved_mark,
            "best": self.best and self.best.state(),
            "best_logged": self.best.key if self.best and self.best_was_logged else None,
        }

    def sync(self) -> None:
        if self._journal is not None:
            self._journal.sync()

    def seal(self) -> None:
        """At a good end: make what was logged outside the loop as safe as the rest."""
        try:
            self.sync()
        except OSError as error:
            console.warn("Cannot sync %s: %s.", self._run_dir / METRICS, error.strerror)
        else:
            self._amend_checkpoint()

    def _amend_checkpoint(self) -> None:
        """Put a row that changed after its step's checkpoint under that manifest's hash."""
        journal = self._journal
        if journal is None or journal.newest is None or journal.mark() == self._saved_mark:
            return
        folder = folder_for(self._run_dir, journal.newest["step"])
        try:
            if has_manifest(folder):
                manifest = read_manifest(folder)
                write_manifest(
                    replace(
                        manifest, meta=msgspec.structs.replace(manifest.run, metrics=journal.mark())
                    )
                )
        except (OSError, CheckpointError) as error:
            console.warn(
                "Cannot add what was logged outside the loop to %s (%s). A rerun drops those "
                "values, unless it logs them again.",
                folder,
                error,
            )

    def check_best_was_logged(self) -> None:
        if self.best is not None and not self.best_was_logged:
            raise ValueError(
                f"best='{self.best.mode}:{self.best.key}', but the loop never logged "
                f"{self.best.key!r}, only {sorted(self._keys)}.{self._near_best(self._keys, 0.5)} "
                "The last checkpoint is saved; correct the key, or log it inside the loop."
            )

    def _near_best(self, keys: set[str], cutoff: float) -> str:
        near = difflib.get_close_matches(self.best.key if self.best else "", keys, 1, cutoff)
        return f" Did you mean {near[0]!r}?" if near else ""

    def close(self) -> None:
        if self._sinks is not None:
            self._sinks.close()
