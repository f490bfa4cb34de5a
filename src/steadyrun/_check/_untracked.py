"""What became of the script's untracked variables when it was resumed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from steadyrun._check import _compare
from steadyrun._check._compare import Difference
from steadyrun._check._trace import Trace

# These exist to carry training on, so losing one is a fault even before it shows elsewhere.
# A generator or a plain variable may serve only a progress bar.
VITAL = ("optimizer", "scheduler", "scaler", "EMA", "module")
_LIKELIEST_FIRST = (*VITAL, "generator", "variable")


class Loss(NamedTuple):
    kind: str
    difference: Difference  # just after the restore

    @property
    def name(self) -> str:
        return self.difference.name


def kind_of(trace: Trace, difference: Difference) -> str:
    kinds = trace.start[difference.rank]["kinds"][difference.kind]
    return str(kinds.get(difference.name, "object"))  # a script may track other names each time


def losses(
    reference: Trace, fresh: Sequence[Trace], resumed: Sequence[Trace], ignore: Sequence[str]
) -> list[Loss]:
    """Variables that a resume left with another value, and that never caught up.

    Those that differ between `fresh` starts too, such as timers, say nothing about resuming.
    """
    cleared = _compare.ever(reference, fresh, "untracked")
    found: dict[str, Loss] = {}
    for trace in resumed:
        differences = _compare.at_start(reference, trace, "untracked", ignore)
        for difference in sorted(differences, key=lambda d: d.expected is None):
            found.setdefault(difference.name, Loss(kind_of(trace, difference), difference))
        names = {difference.name for difference in differences}
        for expected, moment in _compare.shared_steps(reference, trace):
            still = {d.name for d in _compare.between(expected, moment, ["untracked"])}
            # One that is out of scope, as after its function has returned, has not caught up.
            in_scope = {name for event in moment.values() for name in event["untracked"]}
            cleared |= (names & in_scope) - still
            if any(_compare.between(expected, moment, _compare.STEP_PARTS, ignore)):
                break  # from here on, all differs or agrees by chance
    kept = [loss for name, loss in found.items() if name not in cleared]
    return sorted(kept, key=lambda loss: _LIKELIEST_FIRST.index(loss.kind))


def idle(reference: Trace, ignore: Sequence[str]) -> dict[str, str]:
    """The kinds of vital objects that never changed, so that the check could not try them."""
    start = reference.start[0]
    return {
        name: kind
        for name, kind in start["kinds"]["untracked"].items()
        if kind in VITAL and not _compare.is_ignored(name, ignore)
        if all(
            moment[0]["untracked"].get(name) == start["untracked"][name]
            for moment in reference.steps.values()
        )
    }
