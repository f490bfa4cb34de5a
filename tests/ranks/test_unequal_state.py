"""State that differs between ranks resumes exactly, or is refused."""

import shutil

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import steadyrun as sr
from steadyrun.errors import ChangeError, UsageError
from tests.support.processes import run_ranks


def train(folder, what, steps, **options):
    rank = sr.dist.get_rank()
    with sr.Run(folder / what, **options) as run:
        model, seen = nn.Embedding(999, 32).requires_grad_(False), []
        model.register_buffer("count", torch.zeros(()))
        run.track(model=model, seen=sr.per_rank(seen) if what == "per_rank" else seen)
        for step in run.steps(steps=steps):
            model.weight[500, 7] += 1 + rank * (what == "parameter")
            model.count += 1 + rank
            seen.append(step + 10 * rank * (what in ("per_rank", "unmarked")))
    return (
        round(model.weight[500, 7].item() - model.weight[500, 8].item(), 3),
        model.count.item(),
        seen,
    )


KINDS = ["parameter", "buffer", "per_rank", "unmarked"]


def adapt(folder, steps, value=1.0):
    """Over sharded frozen weights, of which training changes one that rank 1 has no part of."""
    with sr.Run(folder / "sharded") as run:
        model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.Linear(3, 1)).requires_grad_(False)
        nn.init.zeros_(model[1].bias)
        model[0].weight[2, 1] = value
        if sr.dist.is_initialized():
            fully_shard(model)
        run.track(model=sr.trainable(model))
        for _ in run.steps(steps=steps):
            with torch.no_grad():
                model(torch.ones(2))
            model.state_dict()["1.bias"] += 1


def on_two(folder):
    for steps in (1, 2):
        adapt(folder / "resumed", steps)
    for what in KINDS:
        train(folder / "resumed", what, 1)
        assert train(folder / "resumed", what, 2) == train(folder / "straight", what, 2)
    with pytest.raises(UsageError, match="Ranks 0 and 1 do not track stage0, stage1 alike"):
        with sr.Run(folder / "names") as run:
            run.track(**{f"stage{sr.dist.get_rank()}": nn.Linear(1, 1)})
            next(iter(run.steps(steps=1)))


@pytest.fixture(scope="module")
def made_by_two(tmp_path_factory):
    run_ranks(2, on_two, folder := tmp_path_factory.mktemp("two"))
    return folder / "resumed"


@pytest.fixture
def folder(made_by_two, tmp_path):
    return shutil.copytree(made_by_two, tmp_path / "copy")


def test_parameters_that_differ_cannot_go_on_with_another_count(folder):
    with pytest.raises(ChangeError, match=r"model\.weight differed between the 2 ranks"):
        train(folder, "parameter", 3, allow_change="*")


@pytest.mark.parametrize("what", ["per_rank", "unmarked"])
def test_a_ranks_state_is_dropped_only_if_allowed(folder, what):
    with pytest.raises(ChangeError, match=r"own state of seen.*\['run\.world_size'\]"):
        train(folder, what, 3)
    assert train(folder, what, 3, allow_change="run.world_size")[2] == [1, 2, 3]


def test_sharded_frozen_weights_are_checked_on_any_count(folder):
    assert sr.load_weights(folder / "sharded") == {"1.bias": 2}
    with pytest.raises(ChangeError, match=r"other frozen weights: model\.0\.weight\."):
        adapt(folder, 3, value=2.0)
    adapt(folder, 3)
    assert sr.load_weights(folder / "sharded") == {"1.bias": 3}


def on_three(folder):
    return train(folder, "buffer", 3)[1], train(folder, "per_rank", 3)[2]


def test_on_more_ranks_buffers_come_from_rank_0_and_new_ranks_start_afresh(folder):
    assert run_ranks(3, on_three, folder) == [(3, [1, 2, 3]), (4, [11, 12, 13]), (5, [23])]
