"""A live run's checkpoints: opened after verifying, committed in the background, then pruned."""

from __future__ import annotations

import dataclasses
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from steadyrun import console
from steadyrun._folder import Folder
from steadyrun._format import (
    Manifest,
    Meta,
    Stretches,
    as_plain,
    folder_for,
    read_manifest,
    write_manifest,
)
from steadyrun._tensors import History, Leaf, Snapshot, Staging
from steadyrun.checkpoint import _recovery
from steadyrun.checkpoint._rewind import rewind, rollback_candidates, rollback_target
from steadyrun.checkpoint._series import Standing, remove_checkpoint, surplus
from steadyrun.checkpoint._writer import commit, save_error
from steadyrun.dist import Team
from steadyrun.errors import DivergedError, LockedError, SaveError

if TYPE_CHECKING:
    from steadyrun.checkpoint._mirror._mirror import Mirror

_RETRY_AFTER = (0.1, 0.5)  # seconds
_FAILURES_IN_A_ROW = 3


@dataclasses.dataclass(frozen=True)
class Save:
    snapshot: Snapshot
    meta: Meta
    prepare: Callable[[], None]  # on the leader, before anything is written
    check: Callable[[Sequence[Leaf]], None]  # on every rank; it may refuse the state
    onto: bool = False  # add to the checkpoint that this step has already


class Checkpoints:
    def __init__(
        self,
        run_dir: Path,
        folder: Folder | None,
        keep: int,
        team: Team,
        background: Team,
        mirror: Mirror | None = None,
    ) -> None:
        """Only the leader has a `folder`. `background` is used from the saving thread alone."""
        self._run_dir, self._folder, self._keep = run_dir, folder, keep
        self._team, self._background = team, background
        hosts = background.exchange(socket.gethostname())
        self._ranks_on_host = hosts.count(hosts[team.rank])
        self._staging = Staging(self._ranks_on_host)
        self._history = History()
        self._standings: list[Standing] = []
        self._pinned: set[int] = set()
        self._failures: list[SaveError] = []  # since the last save that worked
        self._said_blocking = False
        # Not `Thread.join`: before Python 3.13, Ctrl-C in that marks the thread as ended.
        self._is_idle = threading.Event()
        self._is_idle.set()
        self._thread: threading.Thread | None = None
        self.fatal: Exception | None = None
        self.unsaved: set[int] = set()  # steps whose save failed
        self.newest: Meta | None = None  # of the last one that was committed or adopted
        self._mirror = mirror
        # Its thread reads the series, and prunes what it has held back.
        self._series = nullcontext() if mirror is None else mirror.lock
        self._pruned_to = keep
        if mirror is not None:
            mirror.attach(folder, lambda: self._prune(self._pruned_to))

    def open(self, folders: list[Path], known: Manifest | None = None) -> Manifest | None:
        """The first of `folders` that is intact, on every rank. One manifest may be `known`."""
        return _recovery.newest_intact(folders, lambda folder: self._verified(folder, known))

    def open_before(self, step: int) -> Manifest:
        """For a rollback, on every rank: the newest intact one that is older than `step`."""
        self.join()

        def candidates() -> list[Path]:
            mirror, folder = self._mirror, self._folder
            with self._series:  # an upload that ends now must not prune the one that is chosen
                self._pruned_to = max(self._pruned_to, len(self._standings))
            afar = mirror.steps_only_there(folder.record, before=step) if mirror and folder else []
            return rollback_candidates(self._run_dir, step - 1, afar)

        return rollback_target(self._team.on_leader(candidates), self._verified)

    def _verified(self, folder: Path, known: Manifest | None = None) -> Manifest:
        if self._mirror is not None:
            return self._mirror.open(int(folder.name.removeprefix("step-")))
        return _recovery.verified(
            folder, self._team, known if known and known.folder == folder else None
        )

    def pin(self, step: int) -> None:
        """Never prune this step's checkpoint."""
        self._pinned.add(step)

    def adopt(self, folders: list[Path], meta: Meta | None) -> None:
        """Take over from earlier attempts. A smaller `keep` counts from the next save."""
        self.newest = meta
        if self._folder is not None:
            try:
                with self._series:
                    self._standings = _recovery.tidy(self._run_dir, folders, meta)
            except OSError as error:
                raise self._folder.unwritable(error) from error
            self._prune(max(self._keep, meta.keep if meta else 1))
            if self._mirror is not None:
                self._mirror.begin(meta)

    def copy(self, snapshot: Snapshot) -> bool:
        """Give `snapshot` memory of its own, for a later `commit`, if the host has room.

        This does not wait for a save in progress, which may be waiting for a rank that has failed.
        """
        return (Staging(self._ranks_on_host) if self.writer else self._staging).stage(snapshot)

    def commit(self, save: Save) -> None:
        """Copy the state, and write it in the background."""
        self.wait()
        if self.newest and save.meta.step == self.newest.step:
            self._history = History()  # a link must not lead to the checkpoint before
        if self._staging.stage(save.snapshot):
            self._thread = threading.Thread(
                target=self._commit, args=(save,), name="steadyrun-save", daemon=True
            )
            self._is_idle.clear()
            try:
                self._thread.start()
            finally:
                if self._thread not in threading.enumerate():  # it could not start, or has ended
                    self._is_idle.set()
            return
        if not self._said_blocking:
            self._said_blocking = True
            console.get_logger().warning(
                "There is no room for a second copy of the state in host memory, so the loop "
                "waits while each checkpoint is written."
            )
        self._commit(save)

    def amend(self, **fields: Any) -> None:
        """Change what the newest checkpoint says about the run. Its tensors stay as they are."""
        if self.newest is None:
            return
        self.newest = msgspec.structs.replace(self.newest, **fields)
        if self._folder is not None:
            self._refuse_if_taken_over()
            manifest = read_manifest(folder_for(self._run_dir, self.newest.step), shards=False)
            write_manifest(dataclasses.replace(manifest, meta=self.newest))
            if self._mirror is not None:
                self._mirror.changed()

    def go_back(self, to: Meta, skipped: Stretches, from_step: int) -> None:
        """On every rank: set aside all that came after `to`, and record what the run leaves out."""
        if self.fatal is not None and not isinstance(self.fatal, DivergedError):
            raise self.fatal

        def on_leader() -> None:
            self._refuse_if_taken_over()
            if self._folder is not None:
                with self._series:
                    rewind(self._folder, to, skipped, from_step, "script")
                    earlier = [standing for standing in self._standings if standing.step < to.step]
                    self._standings = [*earlier, Standing.of(to)]
                if self._mirror is not None:
                    self._mirror.changed()

        self._team.on_leader(on_leader)
        self.newest, self.fatal, self._history = to, None, History()
        self.unsaved = {step for step in self.unsaved if step < to.step}

    @property
    def writer(self) -> threading.Thread | None:
        """The thread of the save in progress."""
        return None if self._is_idle.is_set() else self._thread

    def join(self, timeout: float | None = None) -> None:
        self._is_idle.wait(timeout)

    def make_readable(self) -> None:
        """On any one rank: wait until it can read every checkpoint that has been committed."""
        self.join()
        if self._mirror is not None and self._mirror.has_separate_folders and self.newest:
            self._mirror.wait_for(self.newest.step)

    def wait(self, *, last: bool = False) -> None:
        """Let the save in progress end, and raise what must fail the run."""
        self.join()
        if self.fatal is not None:
            raise self.fatal
        if last and self._failures:
            raise self._giving_up("The last save failed.")

    def close(self) -> None:
        if self.writer is None:
            self._staging.release()

    def _commit(self, save: Save) -> None:
        meta, step = save.meta, save.meta.step
        try:
            for pause in _RETRY_AFTER:
                try:
                    self._try(save)
                    break
                except SaveError as error:
                    console.get_logger().warning("%s Trying again.", error)
                    time.sleep(pause)
            else:
                self._try(save)
        except SaveError as error:
            self._failures.append(error)
            self.unsaved.add(step)
            console.get_logger().warning("%s Step %d has no checkpoint.", error, step)
            if len(self._failures) >= _FAILURES_IN_A_ROW:
                self.fatal = self._giving_up(f"{_FAILURES_IN_A_ROW} saves in a row failed.")
        except Exception as error:
            self.fatal = error
        else:
            self._failures, self.newest = [], meta
            if self._folder is not None:
                with self._series:
                    self._standings = [s for s in self._standings if s.step != step]
                    self._standings.append(Standing.of(meta))
                best = as_plain(meta.best)
                self._folder.update({"to_step": step}, step=step, checkpoint=step, best=best)
                self._prune(self._keep)
            if self._mirror is not None:
                self._mirror.changed()
        finally:
            self._is_idle.set()

    def _try(self, save: Save) -> None:
        target = folder_for(self._run_dir, save.meta.step)

        def on_leader() -> None:
            self._refuse_if_taken_over()
            try:
                save.prepare()
            except OSError as error:
                raise save_error(target, error) from error

        team = self._background if self._background.connected else Team()
        team.on_leader(on_leader)
        if self._mirror is not None:
            self._mirror.before_a_save(save.meta.step, team)
        # With one checkpoint kept, a link would tie the last to the best.
        history = self._history if self._keep > 1 else History()
        commit(target, save.snapshot, save.meta, team, history, onto=save.onto, check=save.check)

    def is_taken_over(self) -> bool:
        """Whether another writer has been seen in the folder. The next save then fails the run."""
        if self._mirror is not None and self._mirror.lost:
            return True
        return self._folder is not None and self._folder.lock.known_lost

    def _refuse_if_taken_over(self) -> None:
        if self._mirror is not None and self._mirror.lost:
            raise self._mirror.lost
        if self._folder is not None and self._folder.lock.lost:
            raise LockedError(
                f"Another process has taken over {self._run_dir}: this file system's locks "
                "do not reach between hosts. This one stops; run only one at a time."
            )

    def _giving_up(self, what: str) -> SaveError:
        cause = self._failures[-1]
        error = SaveError(
            f"{what} {cause} Earlier checkpoints are intact: free some space or mend the disk, "
            "and run the same command again."
        )
        error.errno, error.__cause__ = cause.errno, cause
        return error

    def _prune(self, keep: int) -> None:
        with self._series:
            self._pruned_to = keep
            in_transit = self._mirror.in_transit if self._mirror else ()
            for standing in surplus(self._standings, keep, {*self._pinned, *in_transit}):
                folder = folder_for(self._run_dir, standing.step)
                try:
                    if folder.exists():
                        remove_checkpoint(folder)
                    self._standings.remove(standing)
                except OSError as error:
                    console.get_logger().warning("Could not delete %s: %s.", folder, error.strerror)
