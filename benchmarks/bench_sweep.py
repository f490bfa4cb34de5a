"""Sweeps: planning grows linearly, and running points costs little more than `xargs` does."""

import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Result, interleave, seconds
from steadyrun._sweep._sweep import Sweep

DIGITS = [sys.executable, str(Path(__file__).parents[1] / "examples" / "digits.py"), "epochs=3"]


def planning(folder: Path, count: int) -> float:
    file = folder / "plan.yaml"
    rates = [n / 1000 for n in range(count // 100)]
    file.write_text(f"grid: {{lr: {rates}, width: {[*range(10)]}, seed: {[*range(10)]}}}")
    return seconds(lambda: Sweep(file, folder / "planned", DIGITS))


def with_sweep(folder: Path) -> float:
    (folder / "seeds.yaml").write_text(f"grid: {{seed: {[*range(8)]}}}")
    argv = [sys.executable, "-m", "steadyrun", "sweep", "seeds.yaml", "--jobs", "2"]
    argv += ["--dir", tempfile.mkdtemp(dir=folder), "--", *DIGITS]
    return seconds(lambda: subprocess.run(argv, cwd=folder, capture_output=True, check=True))


def with_xargs(folder: Path) -> float:
    root = shlex.quote(tempfile.mkdtemp(dir=folder))
    line = f"seq 0 7 | xargs -P2 -I@@ env STEADYRUN_DIR={root}/@@ {shlex.join(DIGITS)} seed=@@"
    return seconds(lambda: subprocess.run(line, shell=True, capture_output=True, check=True))


def measure() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        sizes = {"many": lambda: planning(folder, 10_000), "few": lambda: planning(folder, 1_000)}
        taken = interleave(sizes, rounds=21)
        yield Result("Plan 10,000 points", taken["many"], "1,000 points", taken["few"], target=12)

        runners = {"sweep": lambda: with_sweep(folder), "xargs": lambda: with_xargs(folder)}
        taken = interleave(runners, rounds=3)
        work = "`steadyrun sweep --jobs 2`, 8 digits runs"
        yield Result(work, taken["sweep"], "`xargs -P2`", taken["xargs"], target=1.1)
