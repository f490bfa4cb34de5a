"""The way of a metric: from `run.log` on any rank to the leader's file."""

from __future__ import annotations

from collections.abc import Callable

from steadyrun import console
from steadyrun._changes import is_allowed
from steadyrun._format import METRICS, Mark, Meta, Sum
from steadyrun._session._observer import Observer
from steadyrun._session._options import Options
from steadyrun.dist import Team
from steadyrun.errors import FolderError, UsageError
from steadyrun.metrics import Journal, Means, Pending, Row, averaged


class History:
    def __init__(
        self, options: Options, team: Team, events: Observer, is_taken_over: Callable[[], bool]
    ) -> None:
        self._path, self._allowed = options.dir / METRICS, options.allow_change
        self._team, self._events, self._is_taken_over = team, events, is_taken_over
        self.pending = Pending()
        self.is_open = False
        self.is_exact = False  # a mean must not depend on how its values were spread over ranks
        self.keys: set[str] = set()  # that this attempt has written
        self._journal: Journal | None = None  # on the leader
        self._means: Means | None = Means(0)

    def load(self, meta: Meta) -> None:
        """Stand where the checkpoint does. An uninterrupted run had nothing pending there."""
        self.pending.values.clear()
        self._means = None if meta.epoch_sums is None else Means(meta.step, meta.epoch_sums)

    def open(self, meta: Meta | None) -> None:
        """Go on with the file from this checkpoint, or from nothing. It is not written yet."""
        self._team.on_leader(lambda: self._open_on_leader(meta))
        self.is_open = True

    def _open_on_leader(self, meta: Meta | None) -> None:
        mark, step = (Mark(), 0) if meta is None else (meta.metrics, meta.step)
        try:
            journal = Journal(self._path, mark, -1 if meta is None else step)
            self._journal = journal if journal.is_intact else self._salvage(mark, step)
        except OSError as error:
            raise FolderError(
                f"Cannot go on with {self._path}: {error.strerror}. Mend the disk, and run the "
                "same command again."
            ) from error
        if self._journal.replaces_row:
            console.warn(
                "The row of step %d in %s is put back as the checkpoint has it. It was altered, or "
                "logged to by an attempt that did not end well.",
                step,
                self._path,
            )
        self._events.history_opened(step, self._journal.newest)

    def _salvage(self, mark: Mark, step: int) -> Journal:
        damage = f"{self._path} is missing or damaged: it is not what it was at step {step}."
        if not is_allowed("run.metrics", self._allowed):
            raise FolderError(
                f"{damage} The checkpoint is intact. Restore the file from a copy, or go on "
                "with the rows that can still be read, with allow_change=['run.metrics']."
            )
        console.warn("%s Going on with the rows that can still be read.", damage)
        return Journal.salvage(self._path, mark, step)

    def rewind(self) -> None:
        """Drop the rows that came after the checkpoint."""
        if self._journal is not None:
            self._journal.add([])

    def flush(self, *, wait: bool = True) -> None:
        """On every rank. The leader writes the new rows, or without `wait`, those of last time."""
        rows = self._rows(self.pending, wait=wait)
        if self._journal is not None and not self._is_taken_over():
            self._means = self._means and self._means.including(rows)
            self.keys.update(*rows)
            self._events.reported(self._journal.add(rows))

    def _rows(self, pending: Pending, *, wait: bool = True) -> list[Row]:
        values = pending.take(wait=wait)
        by_rank = self._team.collect(values) if self._team.connected else [values]
        return averaged(by_rank, exact=self.is_exact) if by_rank else []

    def begin_epoch(self, after_step: int) -> None:
        self._means = Means(after_step)

    def epoch_means(self, pending: Pending) -> dict[str, float] | None:
        """On every rank: the means so far, with a copy of what is `pending`."""
        rows, means = self._rows(pending), self._means
        return self._team.on_leader(lambda: means.including(rows).values() if means else None)

    @property
    def sums(self) -> dict[str, Sum] | None:
        return None if self._means is None else self._means.sums

    @property
    def newest_step(self) -> int | None:
        return self._journal.newest["step"] if self._journal and self._journal.newest else None

    def mark(self) -> Mark:
        """For a checkpoint, just after `flush`. Only the leader's is stored."""
        return Mark() if self._journal is None else self._journal.mark()

    def sync(self) -> None:
        if self._journal is not None:
            self._journal.sync()


def uncounted(call: str) -> UsageError:
    return UsageError(
        f"{call} needs to know this epoch from its start, and the checkpoint that the run resumed "
        "from is of format 1, which does not say. Use it from the next epoch on."
    )
