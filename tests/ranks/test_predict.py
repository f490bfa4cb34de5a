import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

import steadyrun as sr
from tests.ranks import jobs
from tests.run.training import Noisy, NoisyStream, noise
from tests.support.bits import bits
from tests.support.processes import run_ranks


def evaluate():
    sr.dist.init()
    sampler = DistributedSampler(range(21), sr.dist.get_world_size(), sr.dist.get_rank())
    loaders = [
        DataLoader(range(21), 4),
        DataLoader(range(21), 4, shuffle=True, drop_last=True),
        DataLoader(range(21), 4, sampler=sampler),
        DataLoader(range(1), 4),
    ]
    found = [sr.predict(lambda x: x * 2, loader).tolist() for loader in loaders]
    nested = sr.predict(
        lambda x: {"a": (x, x.numpy()), "b": list(map(str, x.tolist()))}, loaders[0]
    )
    return found, bits(nested), bits(sr.predict(lambda x: x + noise(), DataLoader(Noisy(5), 2)))


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_each_sample_counts_once_and_in_order_on_every_rank(ranks):
    doubled = list(range(0, 42, 2))
    nested = {"a": (torch.arange(21), np.arange(21)), "b": list(map(str, range(21)))}
    expected = ([doubled, doubled, doubled, [0]], bits(nested), evaluate()[2])
    assert run_ranks(ranks, evaluate) == ranks * [expected]


def predict_own_shares():
    sr.dist.init()
    share = range(sr.dist.get_rank(), 8, 2)
    loaders = [
        DataLoader(range(8), 2, sampler=share),
        DataLoader(range(8), batch_sampler=[[index] for index in share]),
        DataLoader(range(8), 2, sampler=SubsetRandomSampler(share)),
        DataLoader(Subset(range(8), share), 2),
    ]
    for loader in loaders:
        with pytest.raises(sr.errors.UsageError, match="give every rank the same loader"):
            sr.predict(abs, loader)
    return sr.predict(abs, DataLoader(Subset(range(8), [5, 1, 2]), 2)).tolist()


def test_loaders_that_are_shared_out_already_are_refused():
    assert run_ranks(2, predict_own_shares) == 2 * [[5, 1, 2]]


def one_sample_through_fsdp():
    sr.dist.init()
    return sr.predict(jobs.fsdp().eval(), DataLoader(Noisy(1))).shape


def test_a_sharded_model_does_not_hang_on_one_sample():
    assert run_ranks(2, one_sample_through_fsdp) == 2 * [(1, 1)]


@pytest.mark.parametrize("dataset", [Noisy(), NoisyStream()], ids=["map", "stream"])
def test_the_random_state_is_left_alone(dataset):
    def state():
        return bits([torch.get_rng_state(), np.random.get_state(), random.getstate()])

    before = state()
    assert sr.predict(lambda x: x[:, 0] + 0 * noise(), DataLoader(dataset, 3)).tolist() == [
        *range(10)
    ]
    assert state() == before


def test_outputs_without_a_row_for_each_sample_are_explained():
    with pytest.raises(TypeError, match="reduction='none'"):
        sr.predict(torch.sum, DataLoader(range(4), 2))
    with pytest.raises(ValueError, match="empty loader"):
        sr.predict(abs, DataLoader([]))


def test_random_samplers_do_not_decide_the_order():
    samplers = [SubsetRandomSampler([4, 1, 3]), WeightedRandomSampler([0, 0, 0, 0, 1], 9)]
    found = [sr.predict(abs, DataLoader(range(5), 2, sampler=s)).tolist() for s in samplers]
    assert found == [[4, 1, 3], [0, 1, 2, 3, 4]]
