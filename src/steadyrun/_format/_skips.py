"""The steps that a run's rollbacks leave out, as stretches: each its first and its last step."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from steadyrun._format._record import Rollback

Stretches = list[list[int]]


def skipped_by(rollbacks: Iterable[Rollback]) -> Stretches:
    return joined(stretch for rollback in rollbacks for stretch in rollback["skipped"])


def joined(stretches: Iterable[Sequence[int]]) -> Stretches:
    """In order, with those that touch or overlap made one."""
    result: Stretches = []
    for first, last in sorted(map(list, stretches)):
        if result and first <= result[-1][1] + 1:
            result[-1][1] = max(result[-1][1], last)
        else:
            result.append([first, last])
    return result


def stretches_text(stretches: Stretches) -> str:
    """As `steadyrun rollback --skip` takes them."""
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in stretches)


def steps_in(stretches: Stretches) -> str:
    """For a sentence, as in `step 26` or `steps 24-26`."""
    text = stretches_text(stretches)
    return f"step{'s' * (not text.isdecimal())} {text}"
