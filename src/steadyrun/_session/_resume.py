"""A resume goes through the script again: each loop that it enters is put back as it was stored."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from steadyrun import console
from steadyrun._changes import (
    Change,
    changes_between,
    is_allowed,
    refuse_unless_allowed,
    unexplained,
)
from steadyrun._data import Feed
from steadyrun._format import Manifest, Meta, Phase, folder_for
from steadyrun._nested import StateDict
from steadyrun._session._attempt import Found
from steadyrun._session._loop import Data, Loop
from steadyrun._session._options import Options
from steadyrun._session._positions import Position, loaders_built, may_be_another
from steadyrun._tracking import DATA, DDP, Registry
from steadyrun.checkpoint import Checkpoints, Reader
from steadyrun.dist import Layout, Team
from steadyrun.errors import ChangeError, DamagedCheckpointError

_PAST = "run.phases"  # permits what cannot reach a finished phase


class Resume:
    """Nothing here changes what is stored."""

    def __init__(
        self,
        options: Options,
        found: Found,
        first_look: Manifest | None,
        checkpoints: Checkpoints,
        registry: Registry,
        team: Team,
    ) -> None:
        self._options, self._found, self._checkpoints = options, found, checkpoints
        self._registry, self._team, self._allowed = registry, team, options.allow_change
        self._newest = checkpoints.open(found.checkpoints, first_look)
        self.meta = self._newest.run if self._newest else None
        self.phases = list(self.meta.phases) if self.meta else []
        self.changes = self._changes_since(self.meta) if self.meta else []
        self._too_late: dict[int, list[Change]] = {}  # for each finished phase
        self._opened: tuple[int, Reader | None] | None = None
        self._restored: int | None = None  # the phase whose objects are in place
        self.position: Position | None = None  # of the nested loop that was entered last
        self._unclaimed: list[Position] = []  # of nested loops before it
        self.has_gone_back = False  # so the objects have been trained past the checkpoint
        self._only_weights = False  # the rest follows when the script has left its epoch

    def go_back(self, manifest: Manifest, only_weights: bool) -> None:
        """After a rollback, `manifest` is the newest. The loop is then entered again."""
        self._newest, self.meta, self.phases = manifest, manifest.run, [*manifest.run.phases]
        self.changes = self._changes_since(manifest.run)
        self._opened = self._restored = self.position = None
        self.has_gone_back, self._only_weights = True, only_weights

    def _changes_since(self, meta: Meta) -> list[Change]:
        seeds = {"seed": meta.seeding.seed}, {"seed": self._found.seeding.seed}
        return [
            *changes_between(meta.config, self._options.config),
            *changes_between(*seeds, "run."),
        ]

    def is_allowed(self, change: Change) -> bool:
        return not unexplained([change], self.changes, self._allowed)

    def stored(self, index: int) -> Phase | None:
        return self.phases[index] if index < len(self.phases) else None

    def is_past(self, index: int) -> bool:
        """Whether a later phase has a checkpoint."""
        return index + 1 < len(self.phases)

    def objects(self, index: int, *, again: bool = False) -> None:
        """Restore the tracked objects for this phase, if it has a checkpoint and they are not."""
        reader = self.reader(index)
        self._registry.begin_phase(None if self.changes or self._allowed else reader)
        if reader is None:
            return
        meta, waived = reader.manifest.run, self.phases[index].waived
        if self._restored != index or again:
            causes = self._changes_since(meta) if self.is_past(index) else self.changes
            allowed = [*self._allowed, *waived]
            if self._only_weights:
                self._team.on_all(lambda: self._registry.restore_weights(reader, causes, allowed))
                return
            if self.has_gone_back:
                self._registry.go_back(reader)
            self._note(index, self._on_all(lambda: self._registry.restore(reader, causes, allowed)))
            self._restored = index
            if self.has_gone_back:
                self._team.on_all(lambda: self._registry.refuse_leftovers(reader))

    def reader(self, index: int) -> Reader | None:
        """Of the newest checkpoint, or for a finished phase, of its last."""
        if self._opened is None or self._opened[0] != index:
            manifest = self._newest if index + 1 == len(self.phases) else None
            if self.is_past(index):
                manifest = self._end_of(index)
            rank = self._team.rank
            reader = Reader(manifest.as_trained(), rank, verified=True) if manifest else None
            self._opened = index, reader
        return self._opened[1]

    def _end_of(self, index: int) -> Manifest | None:
        if self.phases[index + 1].first_step == self.phases[index].first_step:
            return None  # it took no step
        try:
            return self._checkpoints.open([self._folder_after(index)])
        except DamagedCheckpointError as error:
            if is_allowed(_PAST, self._allowed):
                return None
            raise DamagedCheckpointError(
                f"{self._folder_after(index)} is lost or damaged. It holds the end of phase "
                f"{index + 1}, which the code after that loop must see again. Restore it from a "
                f"copy; or if that code reads no trained state, add allow_change=['{_PAST}']."
            ) from error

    def _folder_after(self, index: int) -> Path:
        return folder_for(self._options.dir, self.phases[index + 1].first_step)

    def leave_phase(self) -> None:
        if self.position is not None:  # its loop had no epoch left to name its loader in
            self._unclaimed, self.position = [*self._unclaimed, self.position], None

    def enter(self, loop: Loop) -> Meta | None:
        """Put a loop that is being entered where it was. A nested one's pass is yet to come."""
        index = loop.number
        if (stored := self.stored(index)) is None:
            self._registry.begin_phase()
            loop.loaders = loaders_built() if loop.is_nested else []
            self._newest = self._opened = None  # a manifest can be large
            return None
        self._check_plan(loop, stored)
        loop.loaders = stored.loaders
        if self.is_past(index):
            loop.step, loop.ended_by = self.phases[index + 1].first_step, stored.ended_by or "limit"
        if (reader := self.reader(index)) is None:
            self.objects(index)
            return None
        meta = reader.manifest.run
        loop.step, loop.epochs_done, loop.epoch_steps = meta.step, meta.epoch, meta.epoch_steps
        if stored.ended_by in ("finish", "break") and not self._reopens(stored, loop):
            loop.ended_by = stored.ended_by
        if not self.is_past(index) and meta.world_size != self._team.size:
            self.changes.append(Change("run.world_size", meta.world_size, self._team.size))
            now = loop.settings or stored.settings
            if "microbatches" not in now:
                console.warn(_about_ranks(meta.world_size, stored, loop.layout, now))
        if loop.is_nested:
            loop.settings = stored.settings
            self.position = Position(reader.read(DATA), stored.settings)
            if not meta.epoch_steps or loop.is_over:
                self._buckets(loop, reader)
            self.objects(index)
        else:
            self._check_settings(loop, stored)
            self._buckets(loop, reader)
            self.objects(index)
            self._go_to(reader.read(DATA), loop)
        return meta

    def enter_pass(self, loop: Loop, data: Data, new_feed: Callable[[], Feed]) -> None:
        """The first inner loop after a resume. Within an epoch, undo what the script did twice."""
        position, reader = self.position, self.reader(loop.number)
        self.position = None
        if position is None or reader is None:
            return
        stored, state = self.phases[loop.number], position.state
        if loop.epoch_steps:
            self._check_settings(loop, stored)
            self._buckets(loop, reader)
            self.objects(loop.number, again=True)
            self._go_to(state, loop)
            return
        follows = state is not None and state["epoch"] == loop.epoch
        is_same = follows and position.may_be_of(data) and not may_be_another(stored, loop.settings)
        if self._team.on_leader(lambda: is_same):
            if not self._team.on_leader(lambda: position.was_resized(data)):
                self._check_settings(loop, stored)
            self._go_to(state, loop)
        elif not _lend(position, data, loop.settings, new_feed, heir=loop.feed):
            self._unclaimed.append(position)

    def catch_up(self, data: Data, settings: dict[str, Any], new_feed: Callable[[], Feed]) -> None:
        """If a finished nested loop read this loader, give it the state that it was left in."""
        unclaimed = self._unclaimed
        self._unclaimed = [one for one in unclaimed if not _lend(one, data, settings, new_feed)]

    def _check_plan(self, loop: Loop, stored: Phase) -> None:
        index, plan, place = loop.number, loop.plan, self._options.dir
        if stored.numbering != plan.numbering:
            raise ChangeError(
                f"Loop {index + 1} of the run in {place} was {_shape(stored.numbering)}, and is "
                f"now {_shape(plan.numbering)}. Enter the same loops in the same order, or use a "
                "new folder."
            )
        changes = list(changes_between(stored.limits, plan.limits, "run."))
        if not self.is_past(index):
            self.changes += changes
        elif changes:
            has_steps = self.phases[index + 1].first_step > 0
            fork = f" with fork_from={str(self._folder_after(index))!r}" if has_steps else ""
            raise ChangeError(
                f"Phase {index + 1} of the run in {place} has another length "
                f"({'; '.join(map(str, changes))}), but phase {index + 2} has trained on from its "
                f"end. Put the length back, or start a new folder{fork}."
            )

    def _reopens(self, stored: Phase, loop: Loop) -> bool:
        """Whether a loop that the script ended early has been given more to do."""
        then, now = stored.limits, loop.plan.limits
        if self.is_past(loop.number):
            return False
        if set(then.values()) == {None}:  # its end can only have come from its config
            return self.meta is not None and bool(self._changes_since(self.meta))
        return any(
            old is not None and ((n := now[k]) is None or n > old) for k, old in then.items()
        )

    def _check_settings(self, loop: Loop, stored: Phase) -> None:
        changes = list(changes_between(stored.settings, loop.settings, "run."))
        found = None if self.has_gone_back else self._found.meta
        newer = found.phases[loop.number :] if found else []
        accepted = (newer or [stored])[0].settings  # those differ if the newest was damaged
        new = [c for c in changes if accepted.get(c.name.removeprefix("run.")) != c.new]
        if not self.is_past(loop.number):
            refused = unexplained(new, self.changes, self._allowed)
            # Only the leader's count: a rank's own share of the data may have any length.
            self._team.on_leader(
                lambda: refuse_unless_allowed(refused, self._allowed, self._options.dir)
            )
        self._note(loop.number, self._team.on_leader(lambda: changes))

    def _buckets(self, loop: Loop, reader: Reader) -> None:
        """Before the objects, which undoes whatever the stand-in passes did to a hook's state."""
        for wrapper, state in zip(loop.wrappers, reader.read(DDP), strict=False):
            wrapper.load(state)

    def _go_to(self, state: StateDict | None, loop: Loop) -> None:
        if (state is None) != (loop.feed is None):
            raise ChangeError(
                f"The run in {self._options.dir} had {'no' if state is None else 'a'} loader. "
                "Call run.steps as before, or use a new folder."
            )
        if (feed := loop.feed) is not None and state is not None:
            allowed = [*self._allowed, *self.phases[loop.number].waived]
            allowed += ["run.position"] * self.is_past(loop.number)
            self._note(loop.number, self._on_all(lambda: feed.load(state, allowed)))
            # At the start of the epoch that was under way, a change may well be that epoch's own.
            if self.has_gone_back and (feed.is_mid_epoch or feed.epoch != loop.last_epoch):
                self._team.on_all(lambda: feed.refuse_leftovers(state))
            if not loop.is_nested and not feed.is_mid_epoch:
                loop.epochs_done, loop.epoch_steps = feed.epoch, 0

    def _on_all(self, work: Callable[[], list[Change]]) -> list[Change]:
        return self._team.on_all(work)[self._team.rank]

    def _note(self, index: int, changes: list[Change]) -> None:
        known = self._too_late.setdefault(index, []) if self.is_past(index) else self.changes
        names = {change.name for change in known}
        known += [change for change in changes if change.name not in names]

    def refuse_changes_to_the_past(self) -> None:
        """A finished phase may differ only in what the present one takes over."""
        present = {change.name for change in self.changes}
        for index, changes in self._too_late.items():
            phase = self.phases[index]
            new = [c for c in changes if phase.waived.get(c.name) != repr(c.new)]
            lost = "".join(f"\n  {change}" for change in new if change.name not in present)
            if lost and not is_allowed(_PAST, self._allowed):
                raise ChangeError(
                    f"Phase {index + 1} of the run in {self._options.dir} is finished, so these "
                    f"changes cannot reach it:{lost}\nPut them back, use a new folder, or leave "
                    f"that phase as it was trained with allow_change=['{_PAST}']."
                )
            waived = phase.waived | {
                change.name: repr(change.new) for change in (*self.changes, *new)
            }
            self.phases[index] = replace(phase, waived=waived)

    def require_all_loops(self, entered: int) -> None:
        if max(entered, 1) < len(self.phases):
            raise ChangeError(
                f"The run in {self._options.dir} has {len(self.phases)} phases, but the block "
                f"ended after {max(entered, 1)}, so the objects do not hold its newest state. "
                "Enter the same loops as before. To read its weights, use sr.load_weights."
            )


def _lend(
    position: Position,
    data: Data,
    settings: dict[str, Any],
    new_feed: Callable[[], Feed],
    heir: Feed | None = None,
) -> bool:
    """Leave the loader as `position` has it, if it is that one's. An `heir` learns its past too."""
    if settings != position.settings or not position.may_be_of(data) or position.state is None:
        return False
    with closing(new_feed()) as feed:
        if (fits := feed.lend(position.state)) and heir is not None:
            heir.follow(feed)
        return fits


def _shape(numbering: tuple[int, int] | None) -> str:
    if numbering is None:
        return "run.steps"
    start, stride = numbering
    return f"run.epochs{f' from {start}' * bool(start)}{f' by {stride}' * (stride != 1)}"


def _about_ranks(then: int, stored: Phase, layout: Layout, new: StateDict) -> str:
    settings, now = stored.settings, len(layout.shares)
    text = (
        f"The checkpoint is from {then} process(es), and now there are {now}. "
        "The run goes on with the samples that remain, but it is no longer exact: its bits will "
        "differ from an uninterrupted run's."
    )
    if type(settings.get("batch_size")) is not int or type(new.get("batch_size")) is not int:
        return text
    before = (
        len(set(stored.shares or range(then))) * settings["batch_size"] * settings["accumulate"]
    )
    after = layout.count * new["batch_size"] * new["accumulate"]
    size = f"stays {after}" if before == after else f"goes from {before} to {after}"
    return f"{text} The global batch size {size}."
