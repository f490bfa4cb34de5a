"""Peak memory of loading the weights from checkpoints that also hold Adam's moments."""

import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import steadyrun as sr
from benchmarks.harness import Result

ROUNDS = 2

# Linux only. Writing 5 to clear_refs resets the peak, so that the imports do not count.
PROBE = """
import pathlib, re, sys
from steadyrun import load_weights

def kibibytes(field):
    return int(re.search(field + r":\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

pathlib.Path("/proc/self/clear_refs").write_text("5")
before = kibibytes("VmRSS")
weights = load_weights(sys.argv[1])
print(kibibytes("VmHWM") - before)
"""


def peak_mebibytes(path: Path) -> float:
    return int(subprocess.check_output([sys.executable, "-c", PROBE, path])) / 1024


def measure() -> Iterator[Result]:
    # One tensor is half of the model, so that a passing copy of it would show.
    weights = {"embed.weight": torch.rand(8192, 4096)}
    weights |= {f"layers.{i}.weight": torch.rand(1024, 1024) for i in range(32)}
    moments = {
        index: {"exp_avg": torch.rand_like(tensor), "exp_avg_sq": torch.rand_like(tensor)}
        for index, tensor in enumerate(weights.values())
    }
    state = {"model": weights, "optimizer": {"state": moments, "param_groups": []}}
    size = sum(tensor.nbytes for tensor in weights.values()) / 2**20

    def save_dcp(path: Path) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.save(state, checkpoint_id=path)

    def save_shards(path: Path) -> None:
        torch.save(weights, path.with_suffix(".pt"))
        sr.checkpoint.export(path.with_suffix(".pt"), path, shard_bytes=2**27)

    writers = {
        "torch.save": lambda path: torch.save(state, path),
        "old torch.save": lambda p: torch.save(state, p, _use_new_zipfile_serialization=False),
        "torch.distributed.checkpoint": save_dcp,
        "safetensors shards": save_shards,
        "steadyrun": lambda path: sr.checkpoint.save(path, state),
    }
    for name, write in writers.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "checkpoint")
            write(path)
            peaks = [peak_mebibytes(path) for _ in range(ROUNDS)]
        work = f"Peak extra memory of load_weights, from {name}"
        yield Result(work, peaks, "the weights", [size] * ROUNDS, target=1.2, unit="MiB")
