"""Bring the tracked objects, the data and the metrics back to the newest intact checkpoint."""

from __future__ import annotations

from typing import Any

from steadyrun import console
from steadyrun.checkpoint._reader import Reader
from steadyrun.data._feed import Feed
from steadyrun.errors import ChangeError
from steadyrun.run import _changes, _recovery
from steadyrun.run._attempt import Attempt
from steadyrun.run._changes import Change
from steadyrun.run._ddp import Wrapper
from steadyrun.run._registry import DATA, DDP


class Resume:
    """First `objects`, then `loop`, then `settle`. Nothing stored changes before the last."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        team = attempt.team
        manifest = _recovery.newest_intact(attempt.found.checkpoints, team)
        self.meta = manifest.meta if manifest else None
        self._reader = Reader(manifest, team.rank, verified=True) if manifest else None
        self._changes: list[Change] = attempt.changes_since(self.meta) if self.meta else []
        self._has_objects = False

    def objects(self) -> None:
        attempt, reader, meta = self._attempt, self._reader, self.meta
        if self._has_objects:
            return
        attempt.registry.note_as_built()
        if reader is not None and meta is not None:
            config_changes = attempt.changes_since(meta)

            def restore() -> None:
                plan = attempt.registry.plan(reader, config_changes)
                self._refuse_unless_allowed(self._unexplained(plan.changes, meta))
                attempt.registry.restore(reader, plan)
                self._changes += plan.changes

            attempt.team.on_all(restore)
            attempt.step = meta["step"]
        self._has_objects = True

    def _unexplained(self, retuned: list[Change], meta: dict[str, Any]) -> list[Change]:
        """Hyperparameters that no accepted change can account for: the script itself is edited."""
        causes = {change.name for change in self._changes}
        if causes - {"run.epochs", "run.steps"} or meta["world_size"] != self._attempt.team.size:
            return []
        stretched = [name for name, kind in meta["kinds"].items() if causes and kind == "scheduler"]
        return [change for change in retuned if change.name.partition(".")[0] not in stretched]

    def _refuse_unless_allowed(self, retuned: list[Change]) -> None:
        patterns = self._attempt.options.allow_change
        # A new rate shows in the optimizer and in its scheduler, and one permission will do.
        short = [change.name.rpartition(".")[2] for change in retuned]
        names = [*(change.name for change in retuned), *short, *(f"run.{name}" for name in short)]
        if not any(_changes.is_allowed(name, patterns) for name in names):
            _changes.refuse_unless_allowed(retuned, patterns, self._attempt.dir)

    def check_settings(self, settings: dict[str, Any], limits: dict[str, Any]) -> None:
        attempt, meta = self._attempt, self.meta
        if meta is None:
            return
        patterns = attempt.options.allow_change
        changes = list(_changes.between(meta["settings"], settings, "run."))
        accepted = (attempt.found.meta or meta)["settings"]  # newer, if that one was damaged
        new = [
            change
            for change in changes
            if change.name != "run.seed"
            and accepted[change.name.removeprefix("run.")] != change.new
            and not _changes.follows_from(change, self._changes)
        ]
        # Only the leader's count: a rank's own share of the data may have any length.
        attempt.team.on_leader(lambda: _changes.refuse_unless_allowed(new, patterns, attempt.dir))
        changes += _changes.between(meta["limits"], limits, "run.")
        if meta["world_size"] != attempt.team.size:
            changes.append(Change("run.world_size", meta["world_size"], attempt.team.size))
            console.warn(_about_ranks(meta["world_size"], meta["settings"], attempt, settings))
        if any(change.name == "run.dataset_length" for change in changes):
            console.warn("With other data, the rest of this epoch may repeat or miss samples.")
        self._changes += [change for change in changes if change not in self._changes]

    def loop(self, feed: Feed | None, wrappers: list[Wrapper]) -> None:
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
                may_end_epoch = _changes.is_allowed("run.position", attempt.options.allow_change)
                feed.load(position, may_end_epoch=may_end_epoch)

        attempt.team.on_all(load_position)
        for wrapper, state in zip(wrappers, reader.read(DDP), strict=False):
            wrapper.load(state)

    def settle(self, total_steps: int | None = None) -> None:
        """Nothing can be refused any more, so make the folder say where the run now stands."""
        attempt, meta = self._attempt, self.meta
        attempt.reporter.open(meta)

        def on_leader() -> None:
            if attempt.folder is None:
                return
            try:
                standings = _recovery.tidy(attempt.dir, attempt.found.checkpoints, meta)
            except OSError as error:
                raise attempt.folder.unwritable(error) from error
            attempt.reporter.rewind()  # only now is there no later checkpoint that needs the rows
            fields: dict[str, Any] = {"step": attempt.step, "seed": attempt.options.seed}
            fields |= {"checkpoint": meta and meta["step"], "best": attempt.reporter.meta()["best"]}
            fields |= {} if total_steps is None else {"total_steps": total_steps}
            attempt.record(self._changes, {"from_step": attempt.step}, **fields)
            if meta is not None:
                attempt.folder.write_config(attempt.options.config)
            attempt.saver.adopt(standings)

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
