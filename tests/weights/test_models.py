"""Choosing among several models, and fitting weights to one."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import steadyrun as sr
from steadyrun.errors import CheckpointError
from tests.support.processes import run_ranks
from tests.weights.models import Net, Tied, assert_same, snapshot

strip_wrappers = sr.checkpoint.strip_wrappers

LAYERS = ["conv_module", "module_a", "submodule", "modules", "_orig_mod_x", "0", "module"]
names = st.lists(st.sampled_from(LAYERS), max_size=3).map(lambda parts: ".".join([*parts, "w"]))
wrappers = st.sampled_from(["module", "_orig_mod", "_checkpoint_wrapped_module"])


@given(st.lists(names, unique=True), st.lists(wrappers, max_size=4), st.data())
def test_stripping_undoes_any_wrapping(keys, outer, data):
    state = {key: index for index, key in enumerate(dict.fromkeys(["head.w", *keys]))}
    wrapped = {}
    for key, value in state.items():
        parts = key.split(".")
        parts.insert(data.draw(st.integers(0, len(parts) - 1)), "_orig_mod")
        wrapped[".".join(outer + parts)] = value
    assert list(strip_wrappers(wrapped).items()) == list(state.items())
    assert strip_wrappers(state) == state


def test_stripping_at_its_edges():
    assert strip_wrappers({}) == {}
    assert strip_wrappers({"module.w": 1, "w": 2}) == {"module.w": 1, "w": 2}
    assert strip_wrappers({"module": 1}) == {"module": 1}
    with pytest.raises(ValueError, match="both become 'w'"):
        strip_wrappers({"_orig_mod.w": 1, "w": 2})
    with pytest.raises(TypeError, match="not a Net"):
        strip_wrappers(Net())
    with pytest.raises(TypeError, match="one is 0"):
        strip_wrappers({0: 1})


def load_across_wrappers():
    dist.init_process_group("gloo")
    ddp = nn.parallel.DistributedDataParallel

    def compiled(model):
        return torch.compile(model, backend="eager")

    def inner(wrap):
        def apply(model):
            model["module"] = wrap(model["module"])
            return model

        return apply

    wraps = [lambda m: m, ddp, nn.DataParallel, compiled, checkpoint_wrapper]
    wraps += [lambda m: compiled(ddp(m)), lambda m: ddp(compiled(m))]
    wraps += [inner(compiled), inner(ddp), inner(checkpoint_wrapper)]
    loaded = 0
    for layers in (["module"], ["module", "head"]):
        for save_as, load_as in itertools.product(wraps, wraps):
            saved, fresh = (nn.ModuleDict({n: nn.Linear(2, 2) for n in layers}) for _ in range(2))
            expected, live = snapshot(saved), fresh.state_dict()
            torch.save(save_as(saved).state_dict(), "c.pt")
            assert_same(sr.load_weights("c.pt", load_as(fresh)), expected)
            assert_same(live, expected)
            loaded += 1
    dist.destroy_process_group()
    return loaded


def test_every_pair_of_wrappers_loads_strictly_with_a_real_child_named_module():
    assert run_ranks(1, load_across_wrappers) == [200]


def load_sharded():
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    mesh = dist.init_device_mesh("cpu", (3,))  # the head's two rows leave one rank with none
    torch.manual_seed(0)
    model, fresh = Net(), Net()
    expected = snapshot(model)
    dcp.save({"model": fully_shard(model, mesh=mesh).state_dict()}, checkpoint_id="dcp")
    sr.load_weights("dcp", fully_shard(fresh, mesh=mesh))
    whole = {name: parameter.full_tensor().detach() for name, parameter in fresh.named_parameters()}
    dist.destroy_process_group()
    return expected, whole | dict(fresh.named_buffers())


def test_fsdp_shards_are_assembled_and_dealt_out_again():
    for expected, loaded in run_ranks(3, load_sharded):
        assert_same(loaded, expected)
        assert_same(sr.load_weights("dcp"), expected)


def test_several_models_need_a_name(net):
    torch.save({"model": Net().state_dict(), "critic": {"state_dict": net.state_dict()}}, "c.pt")
    with pytest.raises(CheckpointError, match=r"several models.*'model', 'critic\.state_dict'"):
        sr.load_weights("c.pt")
    with pytest.raises(CheckpointError, match=r"no weights called 'ema'.*'model'"):
        sr.load_weights("c.pt", name="ema")
    assert_same(sr.load_weights("c.pt", name="critic"), net.state_dict())


def test_a_second_model_is_noticed_whatever_its_parameters_are_called():
    torch.save({"model": {"w": torch.ones(1)}, "teacher": {"w": torch.zeros(1)}}, "c.pt")
    with pytest.raises(CheckpointError, match="several models"):
        sr.load_weights("c.pt")


def test_a_mismatch_is_listed_and_changes_nothing(net):
    state = {**Net().state_dict(), "extra.bias": torch.ones(1), "head.bias": torch.ones(1)}
    del state["body.bias"]
    torch.save(state, "c.pt")
    before = snapshot(net)
    for strict in (True, False):
        with pytest.raises(CheckpointError) as error:
            sr.load_weights("c.pt", net, strict=strict)
        assert "missing (1): body.bias" in str(error.value)
        assert "unexpected (1): extra.bias" in str(error.value)
        assert "misshapen (1): head.bias is (1,) there and (2,) in the model" in str(error.value)
        assert_same(net.state_dict(), before)


def test_two_stored_weights_do_not_go_into_one_tied_weight():
    state, model = snapshot(Tied()), Tied()
    torch.save(state, "copies.pt")
    torch.save(state | {"out.weight": torch.ones(5, 3)}, "untied.pt")
    sr.load_weights("copies.pt", model)
    with pytest.raises(CheckpointError, match=r"ties out\.weight to embed\.weight"):
        sr.load_weights("untied.pt", model)
    assert_same(model.state_dict(), state)


def test_without_strict_what_matches_is_loaded(net):
    torch.save({"head.bias": torch.ones(2), "extra.bias": torch.ones(1)}, "c.pt")
    expected = snapshot(net) | {"head.bias": torch.ones(2)}
    with pytest.raises(CheckpointError, match="strict=False"):
        sr.load_weights("c.pt", net)
    sr.load_weights("c.pt", net, strict=False)
    assert_same(net.state_dict(), expected)


@pytest.mark.parametrize("strict", [True, False])
def test_the_suggested_prefix_works(net, strict):
    torch.save(nn.ModuleDict({"net": net, "loss": nn.Linear(1, 1)}).state_dict(), "c.pt")
    fresh = Net()
    with pytest.raises(CheckpointError, match=r"prefix='net\.'"):
        sr.load_weights("c.pt", fresh, strict=strict)
    sr.load_weights("c.pt", fresh, prefix="net.")
    assert_same(fresh.state_dict(), net.state_dict())
    with pytest.raises(CheckpointError, match="start with: 'net', 'loss'"):
        sr.load_weights("c.pt", prefix="ne")


def test_weights_of_a_part_point_to_that_part(net):
    torch.save(net.state_dict(), "c.pt")
    with pytest.raises(CheckpointError, match=r"get_submodule\('backbone'\)"):
        sr.load_weights("c.pt", nn.ModuleDict({"backbone": Net()}))


class WithExtraState(nn.Module):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_lazy_layers_and_extra_state():
    saved = nn.Sequential(nn.Linear(3, 2), WithExtraState())
    saved[1].note = {"scale": torch.ones(1), "id": b"\xff"}
    torch.save(saved.state_dict(), "c.pt")
    model = nn.Sequential(nn.LazyLinear(2), WithExtraState())
    sr.load_weights("c.pt", model)
    assert torch.equal(model[0].weight, saved[0].weight)
    assert model[1].note == saved[1].note


def test_one_model_under_two_names_is_not_several(net):
    state = net.state_dict()
    torch.save({"model": state, "state_dict": net.state_dict(), "ema": state}, "c.pt")
    assert_same(sr.load_weights("c.pt"), state)
    assert_same(sr.load_weights("c.pt", name="ema"), state)


def test_old_batch_norm_had_no_counter(net):
    torch.save({k: v for k, v in net.state_dict().items() if "batches" not in k}, "c.pt")
    fresh = Net()
    sr.load_weights("c.pt", fresh)
    assert_same(fresh.state_dict(), net.state_dict())


def test_a_model_on_the_meta_device_is_refused(net):
    torch.save(net.state_dict(), "c.pt")
    with pytest.raises(CheckpointError, match="to_empty"):
        sr.load_weights("c.pt", Net().to("meta"))


def test_wrong_arguments(net):
    torch.save(net.state_dict(), "c.pt")
    with pytest.raises(TypeError, match="not a str"):
        sr.load_weights("c.pt", "best")
    with pytest.raises(FileNotFoundError, match="is one checkpoint"):
        sr.load_weights("c.pt", at="best")
    with pytest.raises(ValueError, match="needs the model"):
        sr.load_weights("c.pt", optimizer=torch.optim.SGD(net.parameters()))
