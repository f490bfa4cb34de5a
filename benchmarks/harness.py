"""What every benchmark shares: interleaved timing, and a result that knows its target."""

import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from steadyrun.paths import ensure_dir

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_CPUS = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}  # the variables for ranks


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
    def interval(self) -> tuple[float, float]:
        """Holds the true median with 95% confidence, whatever the noise's shape.

        Under nine rounds it is their whole range, and under six it is less sure.
        """
        ratios = sorted(self.ratios)
        count, left_out = len(ratios), 0
        while sum(math.comb(count, k) for k in range(left_out + 2)) / 2**count <= 0.025:
            left_out += 1
        return ratios[left_out], ratios[-1 - left_out]

    @property
    def missed(self) -> bool:
        return self.target is not None and self.ratio > self.target


def clock() -> float:
    """The time, once the GPU has caught up."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object]) -> float:
    start = clock()
    work()
    return clock() - start


def interleave(trials: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Run each trial once a round, after a warm-up round, so that drift hits all alike."""
    samples: dict[str, list[float]] = {name: [] for name in trials}
    names = list(trials)
    for turn in range(rounds + 1):
        shift = turn % len(names)
        for name in names[shift:] + names[:shift]:
            samples[name].append(trials[name]())
    return {name: values[1:] for name, values in samples.items()}


def against(
    samples: Mapping[str, Sequence[float]], peer: str, targets: Mapping[str, float], unit: str = "s"
) -> Iterator[Result]:
    """A result for each of `samples`, compared with the one called `peer`."""
    for name in samples:
        if name != peer:
            yield Result(name, samples[name], peer, samples[peer], targets.get(name), unit)


@contextmanager
def scratch() -> Iterator[Path]:
    """An empty folder on the checkout's disk, since the system's temp folder may be memory."""
    with tempfile.TemporaryDirectory(prefix="bench-", dir=ensure_dir("runs")) as folder:
        yield Path(folder).absolute()


def resident(field: str = "VmRSS") -> float:
    """This process's memory in MB. `VmHWM` is the peak since `reset_peak`."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")
