"""A metric's state differs between ranks, and each gets its own back."""

import torch

import steadyrun as sr
from tests.run.training import column, stumble
from tests.support.processes import run_ranks


def measure(folder, hook=lambda run: None):
    import torchmetrics

    with sr.Run(folder, save_every=1) as run:
        mean, seen = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
        run.track(mean=mean, seen=seen)
        for _ in run.steps(steps=3):
            mean.update(torch.rand(2))
            seen.update(torch.rand(20_000))  # too large to be stored by every rank anyway
            run.log(result=mean.compute() + seen.compute().sum())
            hook(run)


def straight_and_stumbling(root):
    measure(root / "a")
    stumble(measure, root / "b")


def test_each_rank_gets_its_own_state_back(tmp_path):
    run_ranks(2, straight_and_stumbling, tmp_path)
    assert column(tmp_path / "b", "result") == column(tmp_path / "a", "result")
