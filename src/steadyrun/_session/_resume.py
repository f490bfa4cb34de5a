"""Bring the tracked objects, the data and the metrics back to the newest intact checkpoint."""

from __future__ import annotations

from typing import Any

from steadyrun import console
from steadyrun._changes import (
    Change,
    changes_between,
    follows_from,
    refuse_unless_allowed,
)
from steadyrun._data import Feed
from steadyrun._format import as_plain
from steadyrun._session import _provenance, _recovery
from steadyrun._session._attempt import Attempt
from steadyrun._tracking import DATA, DDP, Wrapper
from steadyrun.checkpoint import Reader
from steadyrun.errors import ChangeError


class Resume:
    """Its methods are called in their order here. Nothing stored changes before `settle`."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        team = attempt.team
        manifest = _recovery.newest_intact(attempt.found.checkpoints, team, attempt.first_look)
        attempt.first_look = None  # a manifest can be large
        self.meta = manifest.meta if manifest else None
        self._reader = Reader(manifest, team.rank, verified=True) if manifest else None
        self._changes: list[Change] = attempt.changes_since(self.meta) if self.meta else []
        self._has_objects = False

    def check_settings(self, settings: dict[str, Any], limits: dict[str, Any]) -> None:
        attempt, meta = self._attempt, self.meta
        if meta is None:
            return
        patterns = attempt.options.allow_change
        changes = list(changes_between(meta.settings, settings, "run."))
        accepted = (attempt.found.meta or meta).settings  # newer, if that one was damaged
        new = [
            change
            for change in changes
            if change.name != "run.seed"
            and accepted[change.name.removeprefix("run.")] != change.new
            and not follows_from(change, self._changes)
        ]
        # Only the leader's count: a rank's own share of the data may have any length.
        attempt.team.on_leader(lambda: refuse_unless_allowed(new, patterns, attempt.dir))
        changes += changes_between(meta.limits, limits, "run.")
        if meta.world_size != attempt.team.size:
            changes.append(Change("run.world_size", meta.world_size, attempt.team.size))
            console.warn(_about_ranks(meta.world_size, meta.settings, attempt, settings))
        self._changes += [change for change in changes if change not in self._changes]

    def buckets(self, wrappers: list[Wrapper]) -> None:
        """Before the objects, which undoes whatever the stand-in passes did to a hook's state."""
        if self._reader is not None:
            for wrapper, state in zip(wrappers, self._reader.read(DDP), strict=False):
                wrapper.load(state)

    def objects(self) -> None:
        attempt, reader, meta = self._attempt, self._reader, self.meta
        if self._has_objects:
            return
        attempt.registry.note_as_built()
        if reader is not None and meta is not None:
            attempt.step = meta.step  # a schedule's lambda may read run.step

            def restore() -> None:
                allowed = attempt.options.allow_change
                self._changes += attempt.registry.restore(reader, self._changes, allowed)

            attempt.team.on_all(restore)
        self._has_objects = True

    def position(self, feed: Feed | None) -> None:
        attempt, reader = self._attempt, self._reader
        if reader is None:
            return

        def load_position() -> None:
            position = reader.read(DATA)
            if (position is None) != (feed is None):
                raise ChangeError(
                    f"The run in {attempt.dir} had {'no' if position is None else 'a'} loader. "
                    "Call run.steps as before, or use a new folder."
                )
            if feed is not None:
                self._changes += feed.load(position, attempt.options.allow_change)

        attempt.team.on_all(load_position)

    def settle(self, total_steps: int | None, *, has_steps: bool) -> None:
        """Nothing can be refused any more, so make the folder say where the run now stands."""
        attempt, meta = self._attempt, self.meta
        if meta is not None:  # an uninterrupted run would not have logged these here
            attempt.reporter.pending.values.clear()
        attempt.reporter.open(meta)
        attempt.saver.best = meta.best if meta else None

        def on_leader() -> None:
            if attempt.folder is None:
                return
            try:
                standings = _recovery.tidy(attempt.dir, attempt.found.checkpoints, meta)
            except OSError as error:
                raise attempt.folder.unwritable(error) from error
            attempt.reporter.rewind()  # only now is there no later checkpoint that needs the rows
            best = attempt.reporter.best
            fields: dict[str, Any] = {"step": attempt.step, "seed": attempt.options.seed}
            fields |= {"checkpoint": meta and meta.step, "best": best and as_plain(best.state())}
            fields |= {} if total_steps is None else {"total_steps": total_steps}
            attempt.record(self._changes, {"from_step": attempt.step}, **fields)
            if meta is not None:
                # Without a step, the results are still those of the stored config.
                attempt.folder.write_config(attempt.options.config if has_steps else meta.config)
                if self._changes and not has_steps:
                    console.warn("No step remains, so training does not see these changes.")
                if has_steps and (drift := _provenance.drift(attempt.folder.record["attempts"])):
                    console.warn(
                        "The run goes on in another setting (%s), so its bits may differ from an "
                        "uninterrupted run's.",
                        "; ".join(map(str, drift)),
                    )
            attempt.saver.adopt(standings, meta.keep if meta else 1)

        attempt.team.on_leader(on_leader)


def _about_ranks(ranks: int, then: dict[str, Any], attempt: Attempt, now: dict[str, Any]) -> str:
    text = (
        f"The checkpoint is from {ranks} process(es), and now there are {attempt.team.size}. "
        "The run goes on with the samples that remain, but it is no longer exact: its bits will "
        "differ from an uninterrupted run's."
    )
    if type(then["batch_size"]) is not int or type(now["batch_size"]) is not int:
        return text
    old = ranks * then["batch_size"] * (then["accumulate"] or 1)
    new = attempt.team.size * now["batch_size"] * (now["accumulate"] or 1)
    size = f"stays {new}" if old == new else f"goes from {old} to {new}"
    return f"{text} The global batch size {size}."
