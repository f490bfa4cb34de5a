"""The run's best score, and the weights that earned it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from steadyrun import console
from steadyrun._format import SCORED, Meta, Score
from steadyrun._nested import StateDict
from steadyrun._tensors import Snapshot, fingerprint, take_snapshot
from steadyrun._wording import did_you_mean
from steadyrun.dist import Team
from steadyrun.errors import UsageError
from steadyrun.metrics import Best


class Scores:
    def __init__(self, best: Best | None, team: Team, weights: Callable[[], StateDict]) -> None:
        self.best = best and replace(best)
        self._team, self._weights = team, weights
        self._known: list[Score] = []  # the stored bests, also by other keys
        self._was_logged = self._was_logged_now = False
        self._hinted: set[str] = set()
        self.logged: list[float] = []  # in this step, on this rank
        self._scored: Snapshot | None = None
        self.needs_all = False  # the ranks hold different parts of the model

    def load(self, meta: Meta | None) -> None:
        self._known = [] if meta is None else [*filter(None, [meta.best]), *meta.earlier_bests]
        if self.best is not None:
            self.best.load(self._known)
            self._was_logged |= meta is not None and meta.best_logged == self.best.key

    def note(self, value: float) -> None:
        """The best key was logged. The step may go on to change the weights, so copy them."""
        self.logged.append(value)
        if self._scored is None and (self._team.size > 1 or self.may_be_beaten):
            self._scored = self._snapshot()
            for leaf in self._scored.leaves:
                leaf.tensor = leaf.tensor.detach().to("cpu", copy=True)

    @property
    def may_be_beaten(self) -> bool:
        return self.best is not None and any(map(self.best.is_beaten_by, self.logged))

    def _snapshot(self) -> Snapshot:
        weights = {SCORED + name: state for name, state in self._weights().items()}
        return take_snapshot(weights, own={(name,) for name in weights})

    def scored_weights(self) -> tuple[Snapshot | None, bool]:
        """This rank's copy, and whether the weights have changed since it was made."""
        then, now = self._scored, self._scored and self._snapshot()
        return then, fingerprint(then) != fingerprint(now)

    def offer(self, total: float, count: int, step: int) -> bool:
        """Whether the mean of what all ranks logged is a new best."""
        if self.best is None or not count:
            return False
        self._was_logged = self._was_logged_now = True
        return self.best.offer(total / count, step)

    def to_store(self, scored: Snapshot | None, has_changed: bool) -> Snapshot | None:
        """On every rank, for a new best: the copy, unless the step's checkpoint has the same."""
        mine = scored is not None, has_changed, self.needs_all or (scored and scored.sharded)
        views = self._team.exchange(mine) if self._team.connected else [mine]
        have, changed, sharded = zip(*views, strict=True)
        if not any(changed):
            return None
        if not have[0] or (any(sharded) and not all(have)):
            raise UsageError(
                "The step changed the weights after the `best` key was logged, and only some ranks "
                "logged it, so the others have no copy of the weights that were scored. Log it on "
                "every rank."
            )
        return scored

    def forget_step(self) -> None:
        self.logged, self._scored = [], None

    def fields(self) -> dict[str, Any]:
        """For a checkpoint's meta."""
        best = self.best
        same = best and (best.mode, best.key)
        return {
            "best": best and best.state(),
            "earlier_bests": [score for score in self._known if (score.mode, score.key) != same],
            "best_logged": best.key if best and self._was_logged else None,
        }

    def hint(self, keys: set[str]) -> None:
        """Warn early of a key that looks misspelt."""
        if self.best is not None and not self._was_logged and self.best.key not in keys:
            if near := did_you_mean(self.best.key, keys - self._hinted - {"step"}, 0.8):
                console.warn("The best key %r has not been logged so far.%s", self.best.key, near)
            self._hinted |= keys

    def require_a_best(self, keys: set[str]) -> None:
        best, keys = self.best, keys - {"step"}
        if best is not None and not self._was_logged:
            raise ValueError(
                f"best='{best.mode}:{best.key}', but the loop never logged {best.key!r}, only "
                f"{sorted(keys)}.{did_you_mean(best.key, keys)} The last checkpoint is saved; "
                "correct the key, or log it inside the loop."
            )
        if best is not None and best.value is None and self._was_logged_now:
            raise ValueError(
                f"best='{best.mode}:{best.key}', but {best.key!r} was NaN each time it was logged, "
                "so the run has no best. The last checkpoint is saved; mend the metric."
            )
