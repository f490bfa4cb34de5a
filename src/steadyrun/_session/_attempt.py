"""One attempt at a run, from entry to exit: join the ranks, open the folder, and close both."""

from __future__ import annotations

import atexit
import os
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from steadyrun import console, dist, seeding
from steadyrun._changes import Change, changes_between, follows_from, refuse_unless_allowed
from steadyrun._folder import Folder, process_age
from steadyrun._format import Manifest, Meta
from steadyrun._session import _fork, _options, _probe, _provenance, _recovery, _slurm
from steadyrun._session._options import Options
from steadyrun._session._reporter import Reporter
from steadyrun._session._saver import Saver
from steadyrun._session._signals import Signals
from steadyrun._session._slurm import requeue_job
from steadyrun._tracking import Registry
from steadyrun.dist import Team
from steadyrun.errors import ChangeError, Stopped, UsageError

_LAST_WORDS = 10.0  # seconds that a failing rank gives a save, which may be waiting for a peer


class Found(NamedTuple):
    """What the leader found in the folder, and tells the other ranks."""

    checkpoints: list[Path]
    meta: Meta | None  # of the newest readable one
    seconds_left: float | None


class Attempt:
    def __init__(self, options: Options, cleanup: ExitStack) -> None:
        """Whatever needs undoing goes onto `cleanup`, also if this fails half way."""
        self.step = 0  # in progress, or outside the loop, completed
        self.folder: Folder | None = None  # on the leader
        self.first_look: Manifest | None = None  # likewise, until the resume takes it
        self.saver: Saver
        self.signals = Signals(announce=dist.is_main_process())
        cleanup.callback(self.signals.close)
        self._joined = not dist.is_initialized()
        self.device = dist.init()
        self.team, self._saving_team = Team.form(), Team.form()
        self.options = self._settle(options)
        self.dir = self.options.dir

        cleanup.callback(self._release_folder)
        self.found = self.team.on_leader(self._open_folder)
        left = self.found.seconds_left
        self.deadline = None if left is None else time.monotonic() + left
        self.saver = Saver(self.dir, self.folder, options.keep, self._saving_team)
        cleanup.callback(self.saver.close)
        self.reporter = Reporter(self.dir, self.options, self.team)
        cleanup.callback(self.reporter.close)
        self.registry = Registry(self.team, self.device, lambda: self.step)
        cleanup.callback(self.registry.close)
        seeding.set_seed(options.seed)

    def _settle(self, options: Options) -> Options:
        """The leader's folder and config, for all. Other differences between ranks are an error."""
        folder = _options.run_folder(options.dir)
        shared = {"seed": options.seed, "save_every": options.cadence, "best": options.best}
        views = self.team.exchange(
            (folder, options.config, {k: repr(v) for k, v in shared.items()})
        )
        folder, config, settings = views[0]
        for rank, (its_folder, its_config, its_settings) in enumerate(views):
            differences = [*changes_between(config, its_config)]
            differences += changes_between(settings, its_settings, "run.")
            # A name with the time in it is the folder's business, which the leader settles.
            if its_folder != folder:
                differences = [c for c in differences if not _names(c, folder, its_folder)]
            if differences:
                raise UsageError(
                    f"The configs of rank 0 and rank {rank} differ: "
                    f"{'; '.join(map(str, differences))}. Give every rank the same settings, and "
                    "keep the rank out of them."
                )
        return _probe.redirect(replace(options, dir=folder, config=config))

    def _open_folder(self) -> Found:
        options, parent = self.options, None
        if options.fork_from is not None and not _recovery.committed(self.dir, None):
            parent = _fork.source(options.fork_from)
            self._refuse_changes(parent.run, parent.folder)
        folder = self.folder = Folder(self.dir, options.seed)
        checkpoints = _recovery.committed(self.dir, folder.record["checkpoint"])
        newest = _recovery.newest_readable(checkpoints)
        changes: list[Change] = []
        if newest is not None:
            changes = self._refuse_changes(newest.run, self.dir)
        elif (stored := folder.stored_config()) is not None:
            changes = self._changes(stored, folder.record["seed"])
            refuse_unless_allowed(changes, options.allow_change, self.dir)

        folder.begin(_provenance.new_attempt(self.device, self.team.size))
        if newest is None:
            folder.write_config(options.config)
            self.record(changes, seed=options.seed)
            if parent is not None:
                folder.update(forked_from=os.path.relpath(parent.folder, self.dir))
                _fork.copy(parent, self.dir)
                folder.update(checkpoint=parent.run.step)
                checkpoints = _recovery.committed(self.dir, None)
                newest = _recovery.newest_readable(checkpoints)
        self.first_look = newest
        limits = [_slurm.seconds_left()]
        limits += [] if options.time_limit is None else [options.time_limit - process_age()]
        left = min((limit for limit in limits if limit is not None), default=None)
        return Found(checkpoints, newest.meta if newest else None, left)

    def _refuse_changes(self, meta: Meta, source: Path) -> list[Change]:
        changes = self.changes_since(meta)
        refuse_unless_allowed(changes, self.options.allow_change, source)
        return changes

    def changes_since(self, meta: Meta) -> list[Change]:
        return self._changes(meta.config, meta.settings["seed"])

    def _changes(self, config: dict[str, Any], seed: int) -> list[Change]:
        seeds = {"seed": seed}, {"seed": self.options.seed}
        changes = list(changes_between(config, self.options.config))
        for change in changes_between(*seeds, "run."):
            changes += [] if follows_from(change, changes) else [change]
        return changes

    def record(self, changes: list[Change], attempt: Any = None, **fields: Any) -> None:
        """On the leader, say what has changed, and put that and `fields` into run.json."""
        if self.folder is not None:
            for change in changes:
                console.info("Changed %s", change)
            known = self.folder.record["attempts"][-1]["changes"]
            known = known | {change.name: change.as_json() for change in changes}
            self.folder.update({"changes": known, **(attempt or {})}, **fields)

    def end(self, status: str | None, reason: str | None = None, *, requeue: bool = False) -> None:
        """End in good order, on every rank. Nobody leaves before the leader has written it down."""

        def on_leader() -> None:
            if self.folder is not None:
                reached = {"to_step": self.step} if status else {"status": "finished"}
                fields = {"step": self.step} if status == "finished" else {}
                self.folder.end(status, {"reason": reason, **reached}, **fields)
                self._release_folder()
            if requeue and reason is not None:
                requeue_job(reason)

        if not self.team.connected:
            if self.team.is_leader:
                on_leader()
            return
        self.team.on_leader(on_leader)
        self.team.exchange(None)  # the first to exit with status 75 gets the others killed
        self.team.disband()
        self._saving_team.disband()
        if self._joined and dist.is_initialized():
            atexit.register(dist.cleanup)  # not now: the script may go on to use the group

    def abort(self, error: BaseException | None) -> None:
        """End without the other ranks: after an error, a second Ctrl-C, or a `break`."""
        failed = isinstance(error, Exception) or _is_bad_exit(error)
        outcome: dict[str, Any] = {"to_step": self.step, "reason": "break"}
        status: str | None = "failed" if failed else "stopped"
        if error is not None and failed:
            outcome |= {"reason": None, "error": _provenance.describe_error(error, self.team.rank)}
            if self.team.size > 1 and _provenance.claim_first_error(self.dir, outcome["error"]):
                console.get_logger().error("The first to fail, with %r", error)
        elif error is not None:
            outcome["reason"] = type(error).__name__
        if isinstance(error, ChangeError) and not self.reporter.is_open:
            status, outcome["status"], outcome["to_step"] = None, "refused", None
        if self.saver.thread is not None and not isinstance(error, KeyboardInterrupt):
            self.saver.thread.join(None if self.team.size == 1 else _LAST_WORDS)
        if self.folder is not None:
            self.folder.end(status, outcome)

    def _release_folder(self) -> None:
        folder, self.folder = self.folder, None
        if folder is not None:
            folder.close(after=self.saver.thread if hasattr(self, "saver") else None)


def _names(change: Change, old_folder: Path, new_folder: Path) -> bool:
    pairs = ((change.old, old_folder), (change.new, new_folder))
    return all(isinstance(text, str) and Path(text).name in str(path) for text, path in pairs)


def _is_bad_exit(error: BaseException | None) -> bool:
    return isinstance(error, SystemExit) and not isinstance(error, Stopped) and bool(error.code)
