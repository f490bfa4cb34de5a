"""On which steps something happens, and how many steps there are."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping

from steadyrun._numbers import whole_number

__all__ = ["FrequencyScheduler", "calculate_steps"]


class FrequencyScheduler:
    """Says on which steps to evaluate, save or plot: often at first, say, and rarely later.

    `frequencies[i]` covers the steps after `steps[i]`, up to and including `steps[i + 1]`, and
    fires on those that it divides. A single frequency needs no `steps`. Or `iters` lists the steps
    outright. 0 and `last_step` always fire, and nothing after `last_step` does.

    A call may name one of the `tags`, and is False while that tag is off. `tags` is a list of
    names, or maps each name to whether it starts on. Iteration and `len` give the steps themselves,
    whatever is switched off. No cost depends on the number of steps.

    >>> when = FrequencyScheduler(37, frequencies=[1, 2, 5], steps=[0, 5, 10])
    >>> list(when)
    [0, 1, 2, 3, 4, 5, 6, 8, 10, 15, 20, 25, 30, 35, 37]
    >>> when.set_tag("debug", False)
    >>> when(15), when(16), when(15, "debug")
    (True, False, False)
    """

    def __init__(
        self,
        last_step: int,
        frequencies: int | Iterable[int] | None = None,
        steps: Iterable[int] | None = None,
        iters: Iterable[int] | None = None,
        *,
        tags: Iterable[str] | Mapping[str, bool] = ("target", "context", "info", "debug"),
    ) -> None:
        self._last_step = last = whole_number("last_step", last_step)
        if iters is None:
            inner = _periodic_spans(last, frequencies, steps)
        elif frequencies is None and steps is None:
            listed = sorted(set(_whole_numbers("iters", iters)))
            inner = [range(step, step + 1) for step in listed if 0 < step < last]
        else:
            raise ValueError("Give either iters, or frequencies and steps, but not both.")
        # Sorted, disjoint and not empty, so that bisecting their starts finds a step's span.
        self._spans = [range(1), *inner, range(last, last + 1)] if last else [range(1)]
        self._starts = [span.start for span in self._spans]
        if isinstance(tags, str):
            tags = [tags]
        self._tags = dict(tags) if isinstance(tags, Mapping) else dict.fromkeys(tags, True)
        self._disabled = False

    @property
    def last_step(self) -> int:
        """The last step that fires."""
        return self._last_step

    def __call__(self, step: int, tag: str | None = None) -> bool:
        step = whole_number("step", step)
        if (tag and not self._tags[self._known(tag)]) or self._disabled:
            return False
        return step in self

    def __contains__(self, step: int) -> bool:
        # `int`, because a range searches for a NumPy integer one item at a time.
        return step == int(step) and int(step) in self._spans[bisect.bisect(self._starts, step) - 1]

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(self._spans)

    def __len__(self) -> int:
        return sum(map(len, self._spans))

    def __repr__(self) -> str:
        first = ", ".join(map(str, itertools.islice(self, 8)))
        rest = f", ..., {self._last_step}" if len(self) > 8 else ""
        return f"<FrequencyScheduler at {first}{rest}>"

    def get_iterations(self, n: int) -> list[int]:
        """The first `n` steps that fire; a `ValueError` if there are fewer."""
        if whole_number("n", n) > len(self):
            raise ValueError(f"{n} steps were asked for, but {self!r} has only {len(self)}.")
        return list(itertools.islice(self, n))

    def set_tag(self, tag: str, enabled: bool) -> None:
        """Switch one tag on or off."""
        self._tags[self._known(tag)] = bool(enabled)

    def set_all_tags(self, enabled: bool) -> None:
        """Switch every tag on or off. Calls without a tag still fire."""
        self._tags = dict.fromkeys(self._tags, bool(enabled))

    def disable(self, flag: bool = True) -> None:
        """Make every call False, until `disable(False)`."""
        self._disabled = flag

    def _known(self, tag: str) -> str:
        if tag not in self._tags:
            raise ValueError(f"There is no tag {tag!r}. Use one of {[*self._tags]}, or pass tags=.")
        return tag


def _periodic_spans(
    last: int, frequencies: int | Iterable[int] | None, steps: Iterable[int] | None
) -> list[range]:
    """The steps that fire strictly between 0 and `last`."""
    if not isinstance(frequencies, Iterable):
        frequencies = [] if frequencies is None else [frequencies]
    periods = _whole_numbers("frequencies", frequencies, minimum=1)
    default = [0] if periods else []
    bounds = default if steps is None else _whole_numbers("steps", steps)
    if len(bounds) != len(periods):
        raise ValueError(
            f"Each frequency needs the step after which it starts, but frequencies is {periods} "
            f"and steps is {steps}."
        )
    if any(a >= b for a, b in itertools.pairwise(bounds)):
        raise ValueError(f"steps must rise, but is {bounds}.")
    spans = (
        range((start // period + 1) * period, min(end + 1, last), period)
        for period, (start, end) in zip(periods, itertools.pairwise([*bounds, last]), strict=True)
    )
    return [span for span in spans if span]


def _whole_numbers(name: str, values: Iterable[int], minimum: int = 0) -> list[int]:
    if not isinstance(values, Iterable) or isinstance(values, str):
        raise TypeError(f"{name} must be a list of integers, but is {values!r}.")
    return [whole_number(f"{name}[{i}]", value, minimum) for i, value in enumerate(values)]


def calculate_steps(
    epochs: int,
    datapoints: int,
    devices: int,
    batch_size: int,
    *,
    drop_last: bool = False,
    accumulate: int = 1,
) -> int:
    """The optimizer steps that `Run` takes, where `batch_size` is that of one device.

    An epoch's last batch counts even if it is short, unless `drop_last`. Its last group of fewer
    than `accumulate` batches is always a step.

    >>> calculate_steps(10, 50_000, devices=4, batch_size=128)
    980
    """
    samples = whole_number("datapoints", datapoints)
    per_round = whole_number("devices", devices, 1) * whole_number("batch_size", batch_size, 1)
    rounds = samples // per_round if drop_last else -(-samples // per_round)
    return whole_number("epochs", epochs) * -(-rounds // whole_number("accumulate", accumulate, 1))
