"""The command's start-up, how `ls` scales, the memory of `show` and `plot`, and `verify`."""

import compileall
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import steadyrun as sr
from benchmarks.harness import Result, interleave, seconds
from steadyrun._format._layout import METRICS
from steadyrun._report._checkpoints import verify_run
from steadyrun.metrics._history import lines

EMPTY_APP = "import typer; app = typer.Typer(); app.command('x')(lambda: None); app()"
# Linux counts the parent's memory into a child's peak, so a small process starts the command.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6)
"""
STEADYRUN = [sys.executable, "-m", "steadyrun"]
MEMORY_LIMIT = 500  # MB


def timed(*command: object) -> float:
    words = list(map(str, command))
    return seconds(lambda: subprocess.run(words, check=True, stdout=subprocess.DEVNULL))


def train(folder: Path, megabytes: int = 0) -> Path:
    config = {"optim": {"lr": 0.1, "betas": [0.9, 0.99]}, "model": {"depth": 12, "name": "vit"}}
    with sr.Run(folder, config, save_every=1, best="min:loss") as run:
        run.track(weights=[torch.randn(250_000 * megabytes // 32) for _ in range(32)])
        for step in run.steps(steps=2):
            run.log(loss=1 / step)
    return folder


def copies(run: Path, root: Path, count: int, steps: int) -> Path:
    """Killed runs, since their step has to come from metrics.jsonl. They share that one file."""
    root.mkdir()
    with open(root / METRICS, "wb") as stream:
        for start in range(0, steps, 100):
            keys = ("loss", "lr", "grad_norm", "tokens_per_second")
            rows = (
                {"step": start + i, **dict.fromkeys(keys, math.sin(start + i))} for i in range(100)
            )
            stream.write(lines(rows))
    record = json.loads((run / "run.json").read_text()) | {"status": "running", "checkpoint": None}
    record["attempts"][-1]["pid_started"] = 0
    for index in range(count):
        folder = sr.paths.ensure_dir(root / str(index))
        (folder / "run.json").write_text(json.dumps(record | {"seed": index}))
        shutil.copy(run / "config.yaml", folder)
        os.link(root / METRICS, folder / METRICS)
    return root


def start_up(run: Path, scratch: Path) -> Iterator[Result]:
    short, long = (copies(run, scratch / f"steps-{n}", 10, n) for n in (100, 100_000))
    trials = {
        "empty": partial(timed, sys.executable, "-c", EMPTY_APP, "--help"),
        "help": partial(timed, *STEADYRUN, "--help"),
        "short": partial(timed, *STEADYRUN, "ls", short),
        "long": partial(timed, *STEADYRUN, "ls", long),
    }
    times, empty = interleave(trials, rounds=9), "--help of an empty Typer app"
    yield Result("--help", times["help"], empty, times["empty"], 1.5)
    yield Result("ls, 10 runs", times["short"], empty, times["empty"], 1.5)
    yield Result("ls, 10 runs of 100,000 steps", times["long"], "of 100 steps", times["short"], 1.5)


def scaling(run: Path, scratch: Path) -> Iterator[Result]:
    roots = {
        str(count): copies(run, scratch / f"runs-{count}", count, 100) for count in (100, 1000)
    }
    trials = {count: partial(timed, *STEADYRUN, "ls", root) for count, root in roots.items()}
    times = interleave(trials, rounds=3)
    yield Result("ls, 1,000 runs", times["1000"], "100 runs", times["100"], 10)


def memory(run: Path, scratch: Path) -> Iterator[Result]:
    long = copies(run, scratch / "million", 1, 1_000_000) / "0"
    for name, *flags in (["show"], ["plot", "--smooth", "0.99", "--out", scratch / "plot.png"]):
        peak = subprocess.check_output([sys.executable, "-c", PEAK, *STEADYRUN, name, long, *flags])
        work = f"{name}, peak memory for 1,000,000 steps of 4 metrics"
        yield Result(work, [float(peak)], "the limit", [MEMORY_LIMIT], 1, unit="MB")


def rehashing(scratch: Path) -> Iterator[Result]:
    run = train(scratch / "large", megabytes=256)

    def read() -> None:
        buffer = bytearray(2**20)
        for path in run.glob("checkpoints/*/*"):
            with open(path, "rb", buffering=0) as stream:
                while stream.readinto(buffer):
                    pass

    trials = {"verify": lambda: seconds(lambda: verify_run(run)), "read": lambda: seconds(read)}
    times = interleave(trials, rounds=9)
    work, peer = (
        "verify past start-up, 2 checkpoints of 256 MB",
        "a plain read, from the page cache",
    )
    yield Result(work, times["verify"], peer, times["read"], 1.5)


def measure() -> Iterator[Result]:
    sr.console.set_level("warning")
    compileall.compile_dir(Path(sr.__file__).parent, quiet=1)  # as pip has done for Typer
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        run = train(scratch / "run")
        for part in (start_up, scaling, memory):
            yield from part(run, scratch)
        yield from rehashing(scratch)
