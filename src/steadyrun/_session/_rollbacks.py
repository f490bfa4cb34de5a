"""The steps that a run leaves out, and the script's own requests for more."""

from __future__ import annotations

from steadyrun import console
from steadyrun._format import Manifest, Rollback, Stretches, joined, skipped_by, steps_in
from steadyrun._session._attempt import Attempt
from steadyrun._session._history import History
from steadyrun._session._loop import Loop
from steadyrun.checkpoint import Checkpoints
from steadyrun.errors import DivergedError

_MOST_IN_A_ROW = 4  # that get the run no further; a few bad batches may well come together


class Rollbacks:
    target: Manifest  # of the last one

    def __init__(self, attempt: Attempt, checkpoints: Checkpoints, history: History) -> None:
        self._history = history
        self._attempt, self._team, self._checkpoints = attempt, attempt.team, checkpoints
        self._skipped = self._team.on_leader(lambda: skipped_by(self._recorded()))
        self._asked: Stretches = []

    def skips(self, step: int) -> bool:
        return bool(self._skipped) and any(first <= step <= last for first, last in self._skipped)

    def count_among(self, steps: range) -> int:
        return _count(self._skipped, steps)

    def ask(self, step: int, count: int) -> None:
        self._asked.append([max(step - count + 1, 1), step])

    def first_asked_for(self) -> int | None:
        """On all ranks: the first step that any of them has asked to leave out."""
        asked = self._team.exchange(self._asked)
        return min((first for each in asked for first, _ in each), default=None)

    def commit(self, loop: Loop) -> None:
        """On all ranks, once they have agreed: roll the folder back, or refuse.

        The others hear of one rank's request a step late. What they ask for in that step is
        dropped, since it comes of weights that are being thrown away.
        """
        asked = [stretch for each in self._team.exchange(self._asked) for stretch in each]
        stretch, self._asked = min(asked, key=lambda one: one[::-1]), []
        self._history.flush()  # so that these rows are set aside too
        self._team.on_leader(lambda: self._require_progress(stretch))
        target = self.target = self._checkpoints.open_before(stretch[0])
        self._checkpoints.go_back(target.run, [stretch], loop.step)
        loop.step, loop.current = target.run.step, None
        self._history.open(target.run)
        self._skipped = joined([*self._skipped, stretch])
        step, without = target.run.step, steps_in([stretch])
        console.info("Rolled back to step %d, to go on without %s.", step, without)

    def _recorded(self) -> list[Rollback]:
        folder = self._attempt.folder
        return folder.record.get("rollbacks", []) if folder else []

    def _require_progress(self, stretch: list[int]) -> None:
        recorded = self._recorded()
        skipped: Stretches = []
        most_trained, in_a_row = -1, 0
        for by, new in [*((r["by"], r["skipped"]) for r in recorded), ("script", [stretch])]:
            before, skipped = skipped, joined([*skipped, *new])
            if by == "command":  # somebody has looked at it
                most_trained, in_a_row = -1, 0
                continue
            end = new[-1][1]
            trained = end - _count(skipped, range(end + 1))
            in_a_row = 1 if trained > most_trained else in_a_row + 1
            most_trained = max(most_trained, trained)
        if before == skipped:
            cause = f"it already leaves out {steps_in([stretch])}"
        elif in_a_row > _MOST_IN_A_ROW:
            cause = f"its last {_MOST_IN_A_ROW} rollbacks got it no further"
        else:
            return
        raise DivergedError(
            f"The run in {self._attempt.dir} asks to roll back at step {stretch[1]}, but {cause}. "
            "Rollbacks make no progress, so these batches are not the cause. Go further back with "
            "`steadyrun rollback`, or change a setting such as the learning rate and name it in "
            "allow_change."
        )


def _count(stretches: Stretches, among: range) -> int:
    return sum(len(range(max(a, among.start), min(b + 1, among.stop))) for a, b in stretches)
