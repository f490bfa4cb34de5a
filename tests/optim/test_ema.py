import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

from steadyrun import dist
from steadyrun.errors import CheckpointError, UsageError
from steadyrun.optim import EMA, _ema
from tests.support import processes


def net():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 1))
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    return model


def batch(step):
    return torch.randn(8, 3, generator=torch.Generator().manual_seed(step))


def train(model, ema, steps):
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in steps:
        model(batch(step)).square().mean().backward()
        opt.step()
        opt.zero_grad()
        ema.update()


def same(a, b):
    assert_close(a, b, rtol=0, atol=0)


def test_agrees_with_torchs_averaged_model_which_also_copies_buffers():
    ema = EMA(model := net(), 0.9)
    peer = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    peer.update_parameters(model)
    for step in range(5):
        train(model, ema, [step])
        peer.update_parameters(model)
    weights = ema.state_dict()["weights"]
    same(weights, dict(peer.module.state_dict()))
    assert weights["1.num_batches_tracked"] == ema.updates == 5
    assert not torch.equal(weights["0.weight"], model[0].weight)


def test_warm_up():
    model = nn.Linear(1, 1)
    nn.init.ones_(model.weight)
    ema = EMA(model, 0.3, warmup=True)
    nn.init.zeros_(model.weight)
    for _ in range(3):
        ema.update()
    assert ema.state_dict()["weights"]["weight"].item() == pytest.approx(2 / 11 * 3 / 12 * 0.3)


def test_a_bf16_model_is_averaged_in_float32(monkeypatch):
    monkeypatch.setattr(_ema, "_WIDENED_AT_ONCE", 10)
    model = net().bfloat16().requires_grad_(False)
    for parameter in model.parameters():
        parameter.fill_(1)
    ema = EMA(model, 0.999)
    for parameter in model.parameters():
        parameter.fill_(2)
    for _ in range(100):
        ema.update()  # in bf16, each of these would round back to 1
    for name, parameter in model.named_parameters():
        assert_close(ema.state_dict()["weights"][name], torch.full(parameter.shape, 2 - 0.999**100))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("decay", [0.25, 0.75])
def test_the_infinities_of_a_mask_do_not_become_nan(dtype, decay):
    model = nn.ParameterDict({"mask": torch.tensor([0, -torch.inf], dtype=dtype)})
    ema = EMA(model, decay)
    model["mask"].data[0] = 1
    ema.update()
    assert ema.state_dict()["weights"]["mask"].tolist() == [1 - decay, -torch.inf]


def test_a_checkpoint_taken_while_applied_resumes_exactly():
    straight = EMA(straight_model := net(), warmup=True)
    train(straight_model, straight, range(101))
    ema = EMA(model := net(), warmup=True)
    train(model, ema, range(100))
    with ema.applied():
        with ema._suspended():
            assert not ema.is_applied
            saved = copy.deepcopy((model.state_dict(), ema.state_dict()))
        assert ema.is_applied
        same(dict(model.state_dict()), saved[1]["weights"])
        same(ema.state_dict(), saved[1])
    resumed = EMA(model := net(), warmup=True)
    model.load_state_dict(saved[0])
    resumed.load_state_dict(saved[1])
    train(model, resumed, [100])
    same(resumed.state_dict(), straight.state_dict())


def test_applied_nests_and_restores_after_an_exception_in_inference_mode():
    ema = EMA(model := net())
    train(model, ema, range(3))
    live, average = copy.deepcopy((model.state_dict(), ema.state_dict()))
    with pytest.raises(UsageError, match="inside"), torch.inference_mode(), ema.applied():
        with ema.applied():
            model(batch(9))  # moves BatchNorm's statistics
        same(model[0].weight, average["weights"]["0.weight"])
        ema.update()
    same((model.state_dict(), ema.state_dict()), (live, average))
    train(model, ema, [3])


def test_autocast_does_not_keep_the_other_weights():
    ema = EMA(model := nn.Linear(3, 1))
    nn.init.constant_(model.weight, 9)
    with torch.autocast("cpu"):
        live = model(batch(0))
        with ema.applied():
            assert not torch.equal(model(batch(0)), live)
        same(model(batch(0)), live)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def forward(self, x):
        self.seen = torch.cat([self.seen, torch.ones(1)])
        return x

    def get_extra_state(self):
        return "extra"

    def set_extra_state(self, state):
        pass


def test_names_are_clean_and_complete_and_replaced_buffers_are_followed():
    plain, inner = net().append(Stateful()), net().append(Stateful())
    inner[1] = checkpoint_wrapper(inner[1])
    ema = EMA(torch.compile(nn.DataParallel(inner), backend="eager"))
    inner(batch(0))
    ema.update()
    weights = ema.state_dict()["weights"]
    assert list(weights) == list(plain.state_dict())
    assert (weights["4.seen"].tolist(), weights["4._extra_state"]) == ([1], "extra")
    with ema.applied():
        inner(batch(0))
    assert inner[4].seen.tolist() == [1]


def test_the_average_follows_the_model_to_another_device():
    ema = EMA(model := nn.Linear(2, 2))
    model.to("meta")
    ema.update()
    assert ema.state_dict()["weights"]["weight"].is_meta


def test_state_is_matched_by_name_and_a_refused_one_changes_nothing():
    ema = EMA(model := net())
    train(model, ema, range(2))
    state = copy.deepcopy(ema.state_dict())
    fresh = EMA(net())
    before = copy.deepcopy(fresh.state_dict())
    wrong = {**state["weights"], "3.weight": torch.ones(1), "other": torch.ones(1)}
    del wrong["0.bias"]
    with pytest.raises(CheckpointError, match=r"0.bias is missing; other .*3.weight is \[1\], not"):
        fresh.load_state_dict({**state, "weights": wrong})
    with pytest.raises(CheckpointError, match="not an EMA's"):
        fresh.load_state_dict(model.state_dict())
    same(fresh.state_dict(), before)
    fresh.load_state_dict({**state, "weights": dict(reversed(state["weights"].items()))})
    same(fresh.state_dict(), state)


def test_bad_arguments():
    with pytest.raises(ValueError, match="decay must be 0 to 1, but is 999"):
        EMA(net(), 999)
    with pytest.raises(TypeError, match="generator"):
        EMA(net().parameters())
    with pytest.raises(ValueError, match="no values yet"):
        EMA(nn.LazyLinear(2))


def compare_sharded_with_plain():
    from torch.distributed.fsdp import fully_shard

    dist.init()
    plain, sharded = net().eval(), net().eval()
    too_early = EMA(sharded)
    fully_shard(sharded[3])  # one row, so rank 1's shard is empty
    fully_shard(sharded)
    with pytest.raises(UsageError, match="after fully_shard"):
        too_early.update()
    outputs = []
    for model in (plain, sharded):
        ema = EMA(model, 0.5)
        train(model, ema, range(3))
        restored = EMA(model)
        restored.load_state_dict(ema.state_dict())
        with torch.no_grad():
            live = model(batch(9))  # leaves the root's weights gathered
            with restored.applied():
                average = model(batch(9))
            same(model(batch(9)), live)
        restored.update()
        train(model, restored, [3])
        outputs.append((live, average, restored.state_dict()["weights"]["0.weight"]))
    live, average, weight = outputs[1]
    assert_close((live, average, weight.full_tensor()), outputs[0])
    assert not torch.allclose(live, average)
    return len(weight.to_local())


def test_fsdp2_keeps_only_local_shards_and_agrees_with_a_plain_model():
    assert processes.run_ranks(2, compare_sharded_with_plain) == [2, 1]
