"""What goes into a checkpoint: the tracked state, where the loop stands, and the history's mark."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec

from steadyrun import console
from steadyrun._format import AFTER, Meta, Seeding
from steadyrun._nested import StateDict
from steadyrun._session._health import Health
from steadyrun._session._history import History
from steadyrun._session._options import Options
from steadyrun._session._scores import Scores
from steadyrun._session._way_out import way_out
from steadyrun._tensors import Leaf, Snapshot, fingerprint
from steadyrun._tracking import Registry
from steadyrun.checkpoint import Checkpoints, Save
from steadyrun.dist import Team
from steadyrun.errors import SaveError, SteadyrunError, UsageError


@dataclass
class Capture:
    """The state at one moment, on one rank."""

    snapshot: Snapshot
    kinds: dict[str, str]
    check: Callable[[Sequence[Leaf]], None]
    scored: tuple[Snapshot | None, bool]
    live: str | None = None  # its fingerprint, if there was no room for a copy


class Saver:
    def __init__(
        self,
        options: Options,
        seeding: Seeding,
        checkpoints: Checkpoints,
        registry: Registry,
        history: History,
        scores: Scores,
        team: Team,
    ) -> None:
        self._options, self._seeding, self._checkpoints = options, seeding, checkpoints
        self._registry, self._history, self._scores, self._team = registry, history, scores, team
        self._health = Health(registry)
        self.step = 0  # of the last save that was begun, or of the checkpoint that was resumed

    def try_out(self, ours: StateDict) -> None:
        """State that cannot be stored fails here, before the first step."""
        with self._registry.snapshot(ours) as snapshot:
            self._health.note_start(snapshot)

    @contextmanager
    def capture(self, step: int, ours: StateDict, prefix: str = "") -> Iterator[Capture]:
        """It shares memory with the state, so commit it inside the block."""
        scored = self._scores.scored_weights()
        with self._registry.snapshot(ours, prefix) as snapshot:
            check = self._health.check_for(snapshot, step, self._advice, prefix)
            yield Capture(snapshot, self._registry.kinds(), check, scored)

    def hold(self, step: int, ours: StateDict) -> Capture:
        """A capture that can be committed later. This talks to no other rank."""
        with self.capture(step, ours) as capture:
            if not self._checkpoints.copy(capture.snapshot):
                capture.live = fingerprint(capture.snapshot)
        return capture

    def make_way(self) -> None:
        """Write the pending rows, and let the last save end."""
        self._history.flush()
        self._checkpoints.wait()
        best = self._scores.best
        if best is not None and best.step in self._checkpoints.unsaved:
            self._scores.load(self._checkpoints.newest)  # a best must have a checkpoint

    def commit(self, capture: Capture, position: dict[str, Any], *, kept: bool) -> None:
        """After `make_way`. `position` holds the fields of `Meta` that the loop knows."""
        snapshot, best, team = capture.snapshot, self._scores.best, self._team
        if capture.live is not None and capture.live != fingerprint(snapshot):
            raise SaveError(
                "The state changed after the loop was left, and the host had no room for a copy "
                "of it. End the loop with run.finish() instead of `break`."
            )
        if not team.connected and snapshot.sharded:
            raise UsageError(
                "The process group was destroyed before the sharded state that `break` left could "
                "be saved. Destroy it after the `with` block."
            )
        is_best = best is not None and best.step == position["step"]
        if is_best and (scored := self._scores.to_store(*capture.scored)):
            snapshot.tree |= scored.tree
            snapshot.leaves += scored.leaves
        meta = Meta(
            **position,
            world_size=team.size if team.connected else 1,
            kinds=capture.kinds,
            config=self._options.config,
            seeding=self._seeding,
            keep=self._options.keep,
            kept=kept,
            metrics=self._history.mark(),
            epoch_sums=self._history.sums,
            **self._scores.fields(),
        )
        if team.connected or team.is_leader:
            self._checkpoints.commit(Save(snapshot, meta, self._history.sync, capture.check))
        self.step = meta.step

    def add_state_after_the_loop(self, newest: Meta, *, keep: bool) -> None:
        """Beside the state that the loop ended with, which a rerun and "best" still need."""
        self.make_way()
        self._registry.note_as_built()
        with self.capture(newest.step, {}, AFTER) as capture:
            fields = {"metrics": self._history.mark(), "kept": keep or newest.kept}
            meta = msgspec.structs.replace(newest, kinds_after=capture.kinds, **fields)
            save = Save(capture.snapshot, meta, self._history.sync, capture.check, onto=True)
            self._checkpoints.commit(save)
        self._checkpoints.wait(last=True)

    def seal(self) -> None:
        """Make what was logged outside a loop as safe as the rest of its step's row."""
        history, newest = self._history, self._checkpoints.newest
        try:
            history.sync()
            if newest and history.newest_step == newest.step and history.mark() != newest.metrics:
                self._checkpoints.amend(metrics=history.mark())
        except (OSError, SteadyrunError) as error:
            console.warn(
                "Cannot add what was logged outside the loop to the checkpoint of step %d (%s). A "
                "rerun drops those values, unless it logs them again.",
                history.newest_step,
                error,
            )

    def _advice(self, step: int) -> str:
        newest = self._checkpoints.newest
        return way_out(self._options.dir, newest.step if newest else None, step)
