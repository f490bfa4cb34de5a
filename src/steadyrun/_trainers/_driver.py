"""The step protocol, for a loop that belongs to a trainer.

The trainer believes that it starts afresh, and takes its batches from here. A step lasts from one
fetch to the next, so validation and hooks belong to it, and a checkpoint never falls inside them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch.optim.swa_utils import SWALR

from steadyrun._data import Step
from steadyrun._run import Run
from steadyrun._session import Data, Plan, Session
from steadyrun.errors import UsageError


def require_a_run(run: object, call: str) -> None:
    if not isinstance(run, Run):
        raise TypeError(
            f"The first argument must be an sr.Run, not a {type(run).__name__}. Write {call}."
        )


class RolledBack(BaseException):
    """The objects are as after a resume, so the trainer must take its loop up as it does then."""


class Driver:
    def __init__(
        self,
        session: Session,
        objects: Mapping[str, Any],
        optimization: Callable[[], dict[str, object]],
        *,
        max_epochs: int | None,
        max_steps: int | None,
        total: int | None,
        has_bar: bool,
    ) -> None:
        """Restore `objects`. Raising a limit reopens a finished run; `total` is only shown.

        `optimization` gives the optimizers and schedulers that the trainer has at the moment.
        """
        self._optimization, self._began_with = optimization, optimization()
        session.track(objects)
        limits = {"epochs": max_epochs, "steps": max_steps}
        self._session = session
        plan = Plan(numbers=range(0), its_limits=limits, its_steps=total, has_its_bar=has_bar)
        self.loop = session.enter_loop(plan)
        session.iterate(self.loop)

    @property
    def is_resumed(self) -> bool:
        return self.loop.step > self.loop.first_step

    @property
    def repeats_epoch_start(self) -> bool:
        """The run stopped within this epoch. The first fetch undoes what its hooks do twice."""
        return bool(self.loop.epoch_steps) and not (self.loop.has_pass or self.loop.is_over)

    @property
    def is_skipped(self) -> bool:
        """The step counts, but its batch is not to be trained on."""
        return self._session.rollbacks.skips(self.loop.step)

    def skipped_among(self, steps: range) -> int:
        return self._session.rollbacks.count_among(steps)

    def begin_epoch(self) -> bool:
        """False if the loop is over."""
        return self._session.begin_epoch(self.loop) is not None

    def enter_pass(self, data: Data, cap: int | None = None) -> None:
        self._session.enter_pass(self.loop, data, cap)
        self.loop.pass_has_begun = True
        self._session.iterate(self.loop)

    def next_step(self) -> Step | None:
        """End the step, which may save or stop, and begin the next. None ends the epoch."""
        self._refuse_a_replacement()
        self._session.end_step(self.loop)
        if not self.loop.in_epoch:
            raise RolledBack
        return self._session.begin_step(self.loop)

    def end_epoch(self, *, is_last: bool, has_more_data: bool) -> None:
        """After all of the trainer's work on it."""
        self._refuse_a_replacement()
        session, step = self._session, self.loop.current
        keep_place = is_last and has_more_data and step is not None and not step.epoch_end
        if step is not None:
            step.epoch_end = True
        session.wishes.finish |= is_last
        last = self.loop.step
        session.end_epoch(self.loop, keep_place=keep_place)
        if self.loop.step < last:
            raise RolledBack

    def _refuse_a_replacement(self) -> None:
        """Before a step is closed, so that no checkpoint is of a trainer that has moved on."""
        then, now = self._began_with, self._optimization()
        if now == then:
            return
        changed = (name for name in then | now if then.get(name) is not now.get(name))
        # StochasticWeightAveraging may bring in its scheduler, since that is restored with it.
        if replaced := [name for name in changed if not isinstance(now.get(name), SWALR)]:
            raise UsageError(
                f"A hook has replaced the trainer's {' and '.join(replaced)}, which a resume would "
                "not build. Train each stage with a call and a trainer of its own, in the same Run."
            )

    def leave(self) -> None:
        self._session.leave_loop(self.loop)

    def save_the_result(self) -> None:
        """After `leave`: make the present state the run's "last", unless a later phase has that."""
        resume = self._session.resume
        if resume is None or not resume.is_past(self.loop.number):
            self._session.save_after_the_loop(keep=False)
