import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import steadyrun as sr
from tests.support import processes


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))


def batches(*sizes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(size, 3, generator=generator) for size in sizes]


def gradients(model):
    grads = [parameter.grad for parameter in model.parameters()]
    return [grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in grads]


def accumulated(model, group, **options):
    model.zero_grad()
    for x, scale in sr.accumulate(group, model, **options):
        (model(x).square().mean() * scale).backward()
    return gradients(model)


def of_one_large_batch(group):
    model = net()
    model(torch.cat(group)).square().mean().backward()
    return gradients(model)


def test_a_short_last_group_is_scaled_by_its_real_size():
    ten = batches(*[4] * 10)
    for group in (ten[:4], ten[4:8], ten[8:], ten[9:]):
        assert_close(accumulated(net(), group), of_one_large_batch(group))


def test_weights_may_be_tensors_and_zero():
    group = batches(3, 300)
    weights = [torch.tensor(3), torch.tensor(300)]
    assert_close(accumulated(net(), group, weights=weights), of_one_large_batch(group))
    assert list(sr.accumulate(["a", "b"], weights=[0, 0])) == [("a", 0), ("b", 0)]


@pytest.mark.parametrize(
    ("arguments", "weights", "message"),
    [
        ((torch.ones(2),), None, "list of batches"),
        (([],), None, "empty"),
        (([1, 2], [3, 4]), None, "Weights go by keyword"),
        (([1, 2],), [1], "2 batches but 1 weights"),
        (([1, 2],), [1, -1], r"weights\[1\] must be at least 0"),
        (([1, 2],), 5, "one number for each"),
    ],
)
def test_bad_input_is_refused_at_the_call(arguments, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sr.accumulate(*arguments, weights=weights)


def wrapped(kind, syncs):
    if kind == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        model = net()
        fully_shard(model[0])
        fully_shard(model)
        model[0].set_all_reduce_hook(syncs.append)
        return model

    def counted(state, bucket):
        syncs.append(bucket.index())
        return allreduce_hook(state, bucket)

    model = DistributedDataParallel(net())
    model.register_comm_hook(None, counted)
    if kind == "compiled":
        return torch.compile(model, backend="eager")
    return nn.Sequential(model) if kind == "inner" else model


def accumulate_on_a_rank(kind):
    sr.dist.init()
    model, rank = wrapped(kind, syncs := []), sr.dist.get_rank()
    for _ in sr.accumulate(batches(1, 1), model):
        break  # must not leave sync switched off

    even = [batches(4, 4, 4, 4, seed=seed) for seed in range(2)]
    assert_close(accumulated(model, even[rank]), of_one_large_batch(even[0] + even[1]))
    uneven = [batches(3, 300), batches(3, 7, seed=1)]
    result = accumulated(model, uneven[rank], weights=map(len, uneven[rank]))
    assert_close(result, of_one_large_batch(uneven[0] + uneven[1]))
    return len(syncs), [grad.tolist() for grad in result]


@pytest.mark.parametrize("kind", ["ddp", "compiled", "inner", "fsdp2"])
def test_two_ranks_sync_once_a_step_and_match_one_large_batch(kind):
    first, second = processes.run_ranks(2, accumulate_on_a_rank, kind)
    assert first == second
    assert first[0] == 2


def warm_up(accumulate):
    sr.dist.init()
    model, rates = net(), []
    opt = torch.optim.SGD(model.parameters())
    with sr.Run(f"run-{accumulate}-{sr.dist.get_world_size()}") as run:
        loader = torch.utils.data.DataLoader(torch.ones(50, 3), 4)
        for group in run.steps(loader, epochs=3, accumulate=accumulate):
            sr.optim.set_lr(opt, sr.optim.cosine_lr(1, 0, run.step, 200, warmup_steps=100))
            accumulated(model, group)
            rates.append(sr.optim.get_lr(opt))
    return rates


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("accumulate", [1, 4])
def test_a_schedule_follows_the_optimizer_steps_which_calculate_steps_counts(
    tmp_path, monkeypatch, ranks, accumulate
):
    monkeypatch.chdir(tmp_path)
    steps = sr.schedule.calculate_steps(3, 50, ranks, 4, accumulate=accumulate)
    expected = [step / 100 for step in range(1, steps + 1)]
    assert processes.run_ranks(ranks, warm_up, accumulate) == [expected] * ranks
