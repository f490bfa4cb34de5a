"""How ranks come to act at the same step, without waiting for each other at every one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from steadyrun._session._signals import REASONS
from steadyrun.dist import Team
from steadyrun.errors import UsageError

_FINISH = len(REASONS) + 2  # places in `Wishes.numbers`
_LEFT = _FINISH + 3


@dataclass(slots=True)
class Wishes:
    """What one rank asks for at the end of a step, or, summed, what all will do."""

    stop: str | None = None
    save: bool = False
    keep: bool = False
    finish: bool = False
    report: bool = False  # move the pending metrics to the leader
    failed: bool = False  # a background save has failed, in a way that needs acting on
    left: int = 0  # ranks that have left their loop, or its epoch
    rollback: bool = False
    best_total: float = 0.0
    best_count: int = 0

    def take(self) -> Wishes:
        """A copy. The requests that hold for only one step are then withdrawn from this one."""
        flags = self.save, self.keep, self.finish, self.report, self.failed, self.left
        taken = Wishes(self.stop, *flags, self.rollback, self.best_total, self.best_count)
        self.save = self.keep = self.finish = self.report = self.rollback = False
        return taken

    def numbers(self) -> list[float]:
        flags = [self.save, self.keep, self.finish, self.report, self.failed, self.left]
        stops = [self.stop == reason for reason in REASONS]
        return [*stops, *flags, self.rollback, self.best_total, self.best_count]

    @classmethod
    def of(cls, numbers: list[float]) -> Wishes:
        stop = next((reason for reason, n in zip(REASONS, numbers, strict=False) if n), None)
        save, keep, finish, report, failed, left, rollback, total, count = numbers[len(REASONS) :]
        flags = save > 0, keep > 0, finish > 0, report > 0, failed > 0
        return cls(stop, *flags, int(left), rollback > 0, total, int(count))


class Agreement:
    """Each step's wishes are summed in the background, and read at the end of the next step.

    A rank with an urgent wish waits for the sum at once. If it shows that all ranks waited, they
    act now; otherwise they all meet at the end of the next step. Nobody ever waits for more than
    a sum to which every rank contributes unprompted, so nothing can hang.
    """

    def __init__(self, team: Team) -> None:
        self._team = team
        self._earlier: Callable[[], list[float]] | None = None
        # Only some ranks asked to finish. That counts exactly one step later, whether or not they
        # happened to meet, so that the last step does not depend on timing.
        self.finishing = False

    def must_finish(self) -> bool:
        """Whether this step is the last, by an earlier wish. The same on every rank."""
        return self.finishing or (self._earlier is not None and self._earlier()[_FINISH] > 0)

    def decide(self, wishes: Wishes, *, wait: bool) -> Wishes:
        wishes.finish |= self.must_finish()
        self.finishing = False
        if self._team.size == 1 or not self._team.connected:
            return wishes
        numbers, wait = wishes.numbers(), wait or wishes.finish or wishes.rollback
        if self._earlier is not None:
            *earlier, _ = self._earlier()
            _refuse_what_needed_all(earlier)
            wait, earlier[_FINISH] = wait or any(earlier), 0
            numbers = [mine + theirs for mine, theirs in zip(numbers, earlier, strict=True)]
        self._earlier = self._team.start_sum([*numbers, wait])
        if not wait:
            return Wishes()
        *totals, waiting = self._earlier()
        if waiting < self._team.size:
            _refuse_what_needed_all(totals)
            return Wishes()
        self._earlier = None
        if 0 < totals[_LEFT] < self._team.size:
            raise _left_alone()
        if 0 < totals[_FINISH] < self._team.size:
            self.finishing, totals[_FINISH] = True, 0
        return Wishes.of(totals)


def _left_alone() -> UsageError:
    return UsageError(
        "Only some ranks left the loop in this step. Let all of them decide alike, or call "
        "run.finish(), which one rank may do alone."
    )


def _refuse_what_needed_all(totals: list[float]) -> None:
    if totals[_LEFT]:
        raise _left_alone()
    if totals[-1]:  # `Wishes.best_count`
        raise UsageError(
            "Only some ranks logged the `best` key, and the others had gone on to the next step "
            "before they could save this one. Log it on every rank (sr.predict gives all of them "
            "the same outputs), or in a step where all ranks see run.epoch_end or run.every(n)."
        )
