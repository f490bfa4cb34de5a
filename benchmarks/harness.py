"""What every benchmark shares: interleaved timing, and a result that knows its target."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    """Samples of one piece of work and of its peer, paired by round."""

    work: str
    samples: Sequence[float]
    peer: str
    peer_samples: Sequence[float]
    target: float | None = None  # the highest ratio that passes
    unit: str = "s"

    @property
    def ratios(self) -> list[float]:
        return [a / b for a, b in zip(self.samples, self.peer_samples, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @property
    def missed(self) -> bool:
        return self.target is not None and self.ratio > self.target


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleave(trials: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Run each trial once a round, after a warm-up round, so that drift hits all alike."""
    samples: dict[str, list[float]] = {name: [] for name in trials}
    names = list(trials)
    for turn in range(rounds + 1):
        shift = turn % len(names)
        for name in names[shift:] + names[:shift]:
            samples[name].append(trials[name]())
    return {name: values[1:] for name, values in samples.items()}
