"""Where two starts of a script first differ."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from steadyrun._check._orders import HASHED
from steadyrun._check._trace import Moment, Trace

STEP_PARTS = ("batch", "metric", "tracked")  # in the order in which a step makes them
_ABSENT = "nothing"


@dataclass(frozen=True)
class Difference:
    step: int
    rank: int
    kind: str  # one of STEP_PARTS, "untracked" or "end"
    name: str
    key: str
    expected: str | None  # None for what is known only by its hash
    found: str | None

    @property
    def place(self) -> str:
        return self.name + self.key

    def __str__(self) -> str:
        if self.kind == "end":
            return f"the loop {self.found}, where the uninterrupted run {self.expected}"
        what = f"the metric {self.place}" if self.kind == "metric" else self.place
        what = "the batch" if (self.kind, self.key) == ("batch", "") else what
        if self.expected is None or self.found is None:
            return f"{what} differs"
        return f"{what} is {self.found}, not {self.expected}"


def is_ignored(name: str, ignore: Sequence[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in ignore)


def between(
    expected: Moment, found: Moment, kinds: Sequence[str], ignore: Sequence[str] = ()
) -> Iterator[Difference]:
    """All that differs at one moment. A variable counts only where both have it."""
    for kind in kinds:
        for rank in sorted(expected.keys() & found.keys()):
            ours, theirs = expected[rank].get(kind, {}), found[rank].get(kind, {})
            for name in ours | theirs:
                if kind == "untracked" and not (name in ours and name in theirs):
                    continue
                then, now = ours.get(name, {}), theirs.get(name, {})
                if then == now or is_ignored(name, ignore):
                    continue
                for key in then | now:
                    values = then.get(key, _ABSENT), now.get(key, _ABSENT)
                    if values[0] != values[1] and not is_ignored(name + key, ignore):
                        old, new = (None if v.startswith(HASHED) else v for v in values)
                        yield Difference(found[rank]["step"], rank, kind, name, key, old, new)


def shared_steps(reference: Trace, other: Trace) -> Iterator[tuple[Moment, Moment]]:
    for step in sorted(reference.steps.keys() & other.steps.keys()):
        yield reference.steps[step], other.steps[step]


def at_start(reference: Trace, other: Trace, kind: str, ignore: Sequence[str]) -> list[Difference]:
    """What differs before `other`'s first step, which is just after its restore if it had one."""
    then = reference.steps.get(other.origin, reference.start)
    return list(between(then, other.start, [kind], ignore))


def first(reference: Trace, other: Trace, ignore: Sequence[str]) -> list[Difference]:
    """All that differs in the first step where anything does, the earliest thing first."""
    for expected, found in shared_steps(reference, other):
        if differences := list(between(expected, found, STEP_PARTS, ignore)):
            return differences
    step = min(reference.last, other.last)
    if other.last > step:
        return [Difference(step, 0, "end", "loop", "", "ended", "goes on")]
    if reference.last > step and other.ending != "bound":
        return [Difference(step, 0, "end", "loop", "", "went on", "ends")]
    return []


def ever(reference: Trace, others: Sequence[Trace], kind: str) -> set[str]:
    """The names of one kind that differ at any step."""
    return {
        difference.name
        for other in others
        for expected, found in shared_steps(reference, other)
        for difference in between(expected, found, [kind])
    }
