"""`python -m benchmarks [NAME ...]` runs the `measure()` of each `bench_NAME.py`."""

import importlib
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import steadyrun as sr
from benchmarks.harness import Result


def figure(samples: Sequence[float], unit: str) -> str:
    value = statistics.median(samples)
    if unit == "s" and value < 1:
        value, unit = (value * 1e6, "µs") if value < 1e-3 else (value * 1e3, "ms")
    return f"{value:.4g} {unit}"


def row(result: Result) -> str:
    verdict = "missed" if result.missed else "met"
    cells = [
        result.work,
        figure(result.samples, result.unit),
        f"{result.peer}, {figure(result.peer_samples, result.unit)}",
        "{:.2f} ({:.2f} to {:.2f})".format(result.ratio, *result.interval),
        "" if result.target is None else f"{result.target:.3g}, {verdict}",
    ]
    return f"| {' | '.join(cells)} |"


def main(names: list[str]) -> int:
    known = sorted(p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py"))
    if unknown := set(names) - set(known):
        sys.exit(f"No benchmark is called {', '.join(unknown)}. Choose from: {', '.join(known)}.")
    if len(names) != 1:  # a process each, since what one leaves in the heap would skew the next
        codes = [subprocess.call([sys.executable, "-m", "benchmarks", n]) for n in names or known]
        return int(any(codes))
    sr.console.set_level("warning")
    print(f"\n{names[0]}\n\n| Work | Median | Against | Ratio (interval) | Target |\n{'|---' * 5}|")
    missed = False
    for result in importlib.import_module(f"benchmarks.bench_{names[0]}").measure():
        print(row(result), flush=True)
        missed |= result.missed
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
