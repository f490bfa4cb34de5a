from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from steadyrun import dist
from steadyrun.dist import _gradients
from steadyrun.errors import UsageError
from tests.support.processes import run_ranks


def in_group(fn):
    dist.init(backend="gloo")
    result = fn(dist.get_rank())
    torch.distributed.barrier()
    dist.cleanup()
    return result


def take_means(rank):
    given = {
        "number": rank,
        "numpy": np.float32(rank),
        "half": torch.full((2, 1), 60000.0, dtype=torch.float16),
        "nested": {1: torch.tensor([rank, 2]), "x": torch.tensor(3.0 * rank, requires_grad=True)},
    }
    found = dist.mean(dict(reversed(given.items())) if rank else given)
    assert given["nested"]["x"] == 3.0 * rank
    assert not found["nested"]["x"].requires_grad
    for differing in ({f"key{rank}": 1.0}, torch.ones(rank + 1), {"a": 1} if rank else {}):
        with pytest.raises(UsageError, match="same keys and shapes"):
            dist.mean(differing)
    return found, dist.mean(rank), dist.mean({})


def test_mean():
    expected = {
        "number": 0.5,
        "numpy": 0.5,
        "half": torch.full((2, 1), 60000.0, dtype=torch.float16),
        "nested": {1: torch.tensor([0.5, 2.0]), "x": torch.tensor(1.5)},
    }
    assert_close(run_ranks(2, in_group, take_means), [(expected, 0.5, {})] * 2, rtol=0, atol=0)


def test_mean_alone_returns_a_copy():
    given = torch.ones(2, dtype=torch.float64)
    assert dist.mean(given).add_(1).tolist() == [2, 2]
    assert given.tolist() == [1, 1]


@pytest.mark.parametrize("bad", ["1", None, [1.0], torch.tensor(1j)])
def test_mean_names_what_it_cannot_take(bad):
    with pytest.raises(TypeError, match=r"value\['a'\]\['b'\] is"):
        dist.mean({"a": {"b": bad}})


def average_disjoint(rank):
    model = nn.ParameterDict({name: torch.zeros(1) for name in ("a", "b", "unused")})
    (10 * model["a"] if rank == 0 else 2 * model["b"]).backward()
    dist.average_gradients(model)
    return {name: p.grad if p.grad is None else p.grad.item() for name, p in model.items()}


def test_gradients_on_different_parameters():
    assert run_ranks(2, in_group, average_disjoint) == [{"a": 5, "b": 1, "unused": None}] * 2


def mixed_model_after_backward(ranks):
    torch.manual_seed(0)
    conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    wide = nn.Linear(40, 40).double()
    wide.bias.requires_grad_(False)
    table = nn.Embedding(5, 2, sparse=True)
    for rank in ranks:
        torch.manual_seed(rank)
        loss = conv(torch.randn(1, 2, 3, 3)).square().sum() + wide(torch.randn(40).double()).sum()
        loss = loss + (table(torch.tensor([rank])).sum() if rank else 0)
        (loss / len(ranks)).backward()
    return nn.ModuleList([conv, wide, table])


def gradients(model):
    return [p.grad if p.grad is None else p.grad.to_dense() for p in model.parameters()]


def average_mixed(rank):
    model = mixed_model_after_backward([rank])
    before = model[0].weight.grad
    with mock.patch.object(_gradients, "_BUCKET_BYTES", 120):
        dist.average_gradients(model)
    assert model[0].weight.grad is before
    assert model[2].weight.grad.is_sparse
    return gradients(model)


def test_gradients_equal_one_large_batch():
    expected = gradients(mixed_model_after_backward(range(3)))
    assert_close(run_ranks(3, in_group, average_mixed), [expected] * 3)


def count_reductions(rank):
    model = nn.ParameterList(torch.zeros(3, dtype=torch.float16) for _ in range(200))
    for parameter in model:
        parameter.grad = torch.full_like(parameter, 60000)
    with mock.patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce) as spy:
        dist.average_gradients(model)
    return spy.call_count, {value for p in model for value in p.grad.tolist()}


def test_small_tensors_share_one_message_and_do_not_overflow():
    assert run_ranks(2, in_group, count_reductions) == [(1, {60000})] * 2


def average_sharded(rank):
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    with pytest.raises(TypeError) as caught:
        dist.average_gradients(fully_shard(nn.Linear(2, 2), mesh=mesh))
    return str(caught.value)


def test_what_is_not_a_plain_model_is_refused():
    assert "'weight' is a DTensor" in run_ranks(2, in_group, average_sharded)[0]
    with pytest.raises(TypeError, match="not generator"):
        dist.average_gradients(nn.Linear(1, 1).parameters())
