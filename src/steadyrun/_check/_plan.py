"""Where to kill, given the steps that the uninterrupted run took, and what that leaves untried."""

from __future__ import annotations

import math
from collections.abc import Sequence

from steadyrun._check._result import Covered, Kill
from steadyrun._check._trace import Trace


def kills(
    first: int, last: int, epoch_ends: Sequence[int], phase_ends: Sequence[int] = ()
) -> list[Kill]:
    """Two, if there is room: one within an epoch, and one at an epoch's end if there is one.

    With several phases, also one between each two of them, and one within the last.
    Each loses the step after its checkpoint, so the last step cannot be a checkpoint.
    """
    steps = range(first, last)
    ends = [step for step in epoch_ends if step in steps]
    within = [step for step in steps if step not in epoch_ends]
    early, late = (first + len(steps) * share for share in (1 / 3, 2 / 3))

    def nearest(candidates: list[int], target: float) -> list[int]:
        # Off the round numbers, where accumulation and schedules would be back at their start.
        ranked = sorted(candidates, key=lambda s: abs(s - target) + 2 * (math.gcd(s, 30) > 1))
        return ranked[:1]

    chosen = nearest(ends, late)
    chosen += nearest(within, late if chosen and chosen[0] < early else early)
    if len(chosen) < 2:
        others = [step for step in steps if step not in chosen]
        chosen += nearest(others, early if ends else late)
    if phase_ends and max(chosen) <= phase_ends[-1]:
        chosen += nearest([s for s in within if s > phase_ends[-1]], (phase_ends[-1] + last) / 2)
    return [Kill(step, step + 1, step in ends) for step in sorted({*chosen, *phase_ends})]


def covered(reference: Trace) -> Covered:
    events = [event for moment in reference.steps.values() for event in moment.values()]
    metrics, tracked = (
        list(dict.fromkeys(name for event in events for name in event[kind]))
        for kind in ("metric", "tracked")
    )
    whole = reference.ending not in ("bound", "rollback") and not reference.cuts
    return Covered(
        reference.origin + 1, reference.last, whole, len(reference.start), metrics, tracked
    )


def gaps(reference: Trace, done: Covered) -> list[str]:
    why = "where it rolls back" if reference.ending == "rollback" else "see --steps and --time"
    found = [] if done.whole_loop else [f"steps after {done.last_step} ({why})"]
    if reference.cuts:
        found.append("the rest of each long phase, which the check ended early")
    if reference.halts[0]["has_loader"]:
        if not any(kill.epoch_end for kill in done.kills):
            found.append("a resume at an epoch's end")
        if all(kill.epoch_end for kill in done.kills):
            found.append("a resume within an epoch")
    return [*found, "the code after the loop, and any later Run (see --loop)"]
