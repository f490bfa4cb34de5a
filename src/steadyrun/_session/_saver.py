"""Checkpoints in the background: one at a time, retried, and pruned only after a commit."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

from steadyrun import console
from steadyrun._folder import Folder
from steadyrun._format import Meta, Score, as_plain, folder_for
from steadyrun._tensors import History, Snapshot, Staging, keep_own_share
from steadyrun.checkpoint import Standing, commit, remove_checkpoint, save_error, saving, surplus
from steadyrun.dist import Team
from steadyrun.errors import LockedError, SaveError

_RETRY_AFTER = (0.1, 0.5)  # seconds
_FAILURES_IN_A_ROW = 3


class Saver:
    def __init__(self, run_dir: Path, folder: Folder | None, keep: int, team: Team) -> None:
        """`team` is for this alone, since it is used from another thread."""
        self._run_dir, self._folder, self._keep, self._team = run_dir, folder, keep, team
        hosts = team.exchange(socket.gethostname())
        self._staging = Staging(ranks_on_host=hosts.count(hosts[team.rank]))
        self._history = History()
        self._standings: list[Standing] = []
        self._failures: list[SaveError] = []  # since the last save that worked
        self._said_blocking = False
        self._known_to_differ: set[str] = set()
        self._newest: int | None = None
        self.thread: threading.Thread | None = None
        self.fatal: Exception | None = None
        self.unsaved: set[int] = set()  # steps whose save failed
        self.best: Score | None = None  # as of the newest checkpoint

    def adopt(self, standings: list[Standing], keep_then: int) -> None:
        """Take over earlier attempts' checkpoints. A smaller `keep` counts from the next save."""
        self._standings = standings
        self._prune(max(self._keep, keep_then))

    def save(self, snapshot: Snapshot, meta: Meta, prepare: Callable[[], None]) -> None:
        """Copy `snapshot` and commit it in the background, after the leader has run `prepare`."""
        self.wait()
        if meta.step == self._newest:  # a link must not lead to the checkpoint before
            self._history = History()
        self._newest = meta.step
        for name in keep_own_share(snapshot, self._team) - self._known_to_differ:
            self._known_to_differ.add(name)
            console.warn(
                "%s differs between ranks, so each rank's is stored. If that is meant, track "
                "it with sr.per_rank. If not, is the model wrapped in DDP or FSDP?",
                name,
            )
        if not self._staging.stage(snapshot):
            if not self._said_blocking:
                self._said_blocking = True
                console.get_logger().warning(
                    "There is no room for a second copy of the state in host memory, so the loop "
                    "waits while each checkpoint is written."
                )
            self._commit(snapshot, meta, prepare)
            return
        self.thread = threading.Thread(
            target=self._commit, args=(snapshot, meta, prepare), name="steadyrun-save", daemon=True
        )
        self.thread.start()
        saving[self._run_dir.resolve()] = self.thread

    def wait(self, *, last: bool = False) -> None:
        """Let the save in progress end, and raise what must fail the run."""
        if self.thread is not None:
            self.thread.join()
        if self.fatal is not None:
            raise self.fatal
        if last and self._failures:
            raise self._giving_up("The last save failed.")

    def close(self) -> None:
        if self.thread is None or not self.thread.is_alive():
            self._staging.release()

    def _commit(self, snapshot: Snapshot, meta: Meta, prepare: Callable[[], None]) -> None:
        try:
            for pause in _RETRY_AFTER:
                try:
                    self._try(snapshot, meta, prepare)
                    break
                except SaveError as error:
                    console.get_logger().warning("%s Trying again.", error)
                    time.sleep(pause)
            else:
                self._try(snapshot, meta, prepare)
        except SaveError as error:
            self._failures.append(error)
            self.unsaved.add(meta.step)
            console.get_logger().warning("%s Step %d has no checkpoint.", error, meta.step)
            if len(self._failures) >= _FAILURES_IN_A_ROW:
                self.fatal = self._giving_up(f"{_FAILURES_IN_A_ROW} saves in a row failed.")
        except Exception as error:
            self.fatal = error
        else:
            self._failures, self.best = [], meta.best
            if self._folder is not None:
                step = meta.step
                self._standings = [s for s in self._standings if s.step != step]
                self._standings.append(Standing.of(meta))
                self._folder.update(
                    {"to_step": step}, step=step, checkpoint=step, best=as_plain(meta.best)
                )
                self._prune(self._keep)

    def _try(self, snapshot: Snapshot, meta: Meta, prepare: Callable[[], None]) -> None:
        target = folder_for(self._run_dir, meta.step)

        def on_leader() -> None:
            if self._folder is not None and self._folder.lock.lost:
                raise LockedError(
                    f"Another process has taken over {self._run_dir}: this file system's locks "
                    "do not reach between hosts. This one stops; run only one at a time."
                )
            try:
                prepare()
            except OSError as error:
                raise save_error(target, error) from error

        self._team.on_leader(on_leader)
        # With one checkpoint kept, a link would tie the last to the best.
        history = self._history if self._keep > 1 else History()
        commit(target, snapshot, meta, self._team, history)

    def _giving_up(self, what: str) -> SaveError:
        cause = self._failures[-1]
        error = SaveError(
            f"{what} {cause} Earlier checkpoints are intact: free some space or mend the disk, "
            "and run the same command again."
        )
        error.errno, error.__cause__ = cause.errno, cause
        return error

    def _prune(self, keep: int) -> None:
        for standing in surplus(self._standings, keep):
            folder = folder_for(self._run_dir, standing.step)
            try:
                if folder.exists():
                    remove_checkpoint(folder)
                self._standings.remove(standing)
            except OSError as error:
                console.get_logger().warning("Could not delete %s: %s.", folder, error.strerror)
