"""The helpers' speed: EMA updates, FrequencyScheduler at any length, and `import steadyrun`."""

import subprocess
import sys
from collections.abc import Callable, Iterator

from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.harness import Result, interleave, seconds
from steadyrun.optim import EMA
from steadyrun.schedule import FrequencyScheduler

Work = Callable[[], object]


def compare(work: str, ours: Work, peer: str, theirs: Work, target: float, rounds: int) -> Result:
    trials = {"ours": lambda: seconds(ours), "theirs": lambda: seconds(theirs)}
    samples = interleave(trials, rounds)
    return Result(work, samples["ours"], peer, samples["theirs"], target)


def ema_update(width: int, depth: int) -> Result:
    blocks = (nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width)) for _ in range(depth))
    model = nn.Sequential(*blocks)
    peer = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    size = sum(parameter.numel() for parameter in model.parameters())
    return compare(
        f"`EMA.update`, {size / 1e6:.1f}M values in {len(model.state_dict())} tensors",
        EMA(model, 0.999).update,
        "`AveragedModel`",
        lambda: peer.update_parameters(model),
        target=1,
        rounds=101,
    )


def scheduler(last: int) -> Work:
    def build_and_call() -> None:
        for _ in range(1000):
            FrequencyScheduler(last, [1, 2, 3], [0, last // 5, last // 2])(last - 1)

    return build_and_call


def interpreter(code: str) -> Work:
    return lambda: subprocess.run([sys.executable, "-c", code], check=True)


def measure() -> Iterator[Result]:
    yield ema_update(width=64, depth=100)
    yield ema_update(width=1024, depth=24)
    yield compare(
        "Build and call 1,000 `FrequencyScheduler`s of 10^12 steps",
        scheduler(10**12),
        "10 steps",
        scheduler(10),
        target=1.25,  # "the same", but for Python's slower arithmetic on integers past 2**30
        rounds=21,
    )
    yield compare(
        "`import steadyrun`",
        interpreter("import steadyrun"),
        "bare interpreter",
        interpreter("pass"),
        target=3,
        rounds=21,
    )
