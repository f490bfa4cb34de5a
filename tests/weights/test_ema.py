import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import steadyrun as sr
from steadyrun.errors import CheckpointError
from tests.weights.models import Net, Tied, assert_same


def averages(model):
    return {key: value.detach() + 0.01 for key, value in model.named_parameters()}


def save_nameless(model, optimizer):
    """NeMo's layout. Returns the weights that name="ema" should give."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    ema = {id(p): p.detach() + 0.01 for p in parameters}
    states = [{"opt": optimizer.state_dict(), "ema": tuple(ema.values())}]
    torch.save({"state_dict": model.state_dict(), "optimizer_states": states}, "c.ckpt")
    return {k: ema.get(id(v), v.detach()) for k, v in model.state_dict(keep_vars=True).items()}


def with_decay_groups(model, named=False):
    items = list(model.named_parameters())
    groups = [
        [(n, p) if named else p for n, p in items if n.endswith(e)] for e in ("bias", "weight")
    ]
    return torch.optim.SGD([{"params": group} for group in groups])


@pytest.mark.parametrize("key", ["ema", "model_ema", "state_dict_ema", "EMAState"])
def test_named_averages_take_their_buffers_from_the_live_weights(net, key):
    torch.save({"model": net.state_dict(), key: {"decay": 0.9, "shadow": averages(net)}}, "c.pt")
    assert_same(sr.load_weights("c.pt"), net.state_dict())
    assert_same(sr.load_weights("c.pt", Net(), name="ema"), net.state_dict() | averages(net))


def test_the_averaged_model_of_torch(net):
    averaged = AveragedModel(Net())
    torch.save({"model": net.state_dict(), "ema": averaged.state_dict()}, "c.pt")
    assert_same(sr.load_weights("c.pt", name="ema"), averaged.module.state_dict())


def test_an_average_kept_as_a_child(net):
    torch.save(
        {"state_dict": nn.ModuleDict({"model": Net(), "model_ema": net}).state_dict()}, "c.pt"
    )
    assert_same(sr.load_weights("c.pt", Net(), name="ema"), net.state_dict())


def test_several_averages_need_a_name(net):
    torch.save({"ema_fast": Net().state_dict(), "ema_slow": net.state_dict()}, "c.pt")
    with pytest.raises(CheckpointError, match="'ema_fast', 'ema_slow'"):
        sr.load_weights("c.pt", name="ema")
    assert_same(sr.load_weights("c.pt", name="ema_slow"), net.state_dict())


def test_one_group_follows_the_model(net):
    expected = save_nameless(net, torch.optim.SGD(net.parameters()))
    assert_same(sr.load_weights("c.ckpt", name="ema"), expected)
    assert_same(sr.load_weights("c.ckpt", Net(), name="ema"), expected)
    assert_same(sr.load_weights("c.ckpt"), net.state_dict())


def test_decay_groups_need_the_optimizer(net):
    expected, fresh = save_nameless(net, with_decay_groups(net)), Net()
    with pytest.raises(CheckpointError, match="optimizer="):
        sr.load_weights("c.ckpt", fresh, name="ema")
    with pytest.raises(CheckpointError, match=r"groups of \[3, 3\] parameters, not \[6\]"):
        sr.load_weights("c.ckpt", fresh, name="ema", optimizer=torch.optim.SGD(fresh.parameters()))
    with pytest.raises(ValueError, match="not the model's"):
        sr.load_weights("c.ckpt", fresh, name="ema", optimizer=with_decay_groups(net))
    sr.load_weights("c.ckpt", fresh, name="ema", optimizer=with_decay_groups(fresh))
    assert_same(fresh.state_dict(), expected)


def test_an_optimizer_that_stored_its_names_is_not_needed(net):
    expected = save_nameless(net, with_decay_groups(net, named=True))
    assert_same(sr.load_weights("c.ckpt", name="ema"), expected)


def test_shapes_that_all_differ_settle_the_order():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4))
    expected = save_nameless(model, with_decay_groups(model))
    assert_same(sr.load_weights("c.ckpt", name="ema"), expected)


def test_one_group_in_another_order_is_not_misplaced():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = torch.optim.SGD([*model[1].parameters(), *model[0].parameters()])
    expected = save_nameless(model, optimizer)
    with pytest.raises(CheckpointError, match=r"looks like.*optimizer="):
        sr.load_weights("c.ckpt", model, name="ema")
    assert_same(sr.load_weights("c.ckpt", model, name="ema", optimizer=optimizer), expected)


def test_frozen_layers_of_the_same_shape_need_the_model():
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
    expected = save_nameless(model, torch.optim.SGD(model[1].parameters()))
    with pytest.raises(CheckpointError, match="optimizer="):
        sr.load_weights("c.ckpt", name="ema")
    assert_same(sr.load_weights("c.ckpt", model, name="ema"), expected)


def test_tied_weights_are_averaged_under_both_keys():
    model = Tied()
    expected = save_nameless(model, torch.optim.SGD(model.parameters()))
    torch.save({"model": model.state_dict(), "ema": averages(model)}, "named.pt")
    for path in ("c.ckpt", "named.pt"):
        assert_same(sr.load_weights(path, name="ema"), expected)
        assert_same(sr.load_weights(path, Tied(), name="ema"), expected)


def test_nameless_averages_under_a_prefix(net):
    system, fresh = nn.ModuleDict({"net": net}), Net()
    save_nameless(system, with_decay_groups(system))
    sr.load_weights("c.ckpt", fresh, name="ema", prefix="net", optimizer=with_decay_groups(fresh))
    assert_same(fresh.state_dict(), net.state_dict() | averages(net))


def test_shadow_parameters_beside_the_model(net):
    shadow = {"decay": 0.9, "shadow_params": list(averages(net).values())}
    torch.save({"model": net.state_dict(), "ema": shadow}, "c.pt")
    assert_same(sr.load_weights("c.pt", name="ema"), net.state_dict() | averages(net))


def holder_of(net, **options):
    """ema-pytorch's, with an average that is far from the live weights."""
    from ema_pytorch import EMA

    return EMA(net, ema_model=Net(), **options)


LAYOUTS = {
    "alone": lambda net, holder: holder.state_dict(),
    "beside": lambda net, holder: {"model": net.state_dict(), "ema": holder.state_dict()},
    "renamed": lambda net, holder: {"model": net.state_dict(), "slow": holder.state_dict()},
    "wrapped": lambda net, holder: {"ema": nn.DataParallel(holder).state_dict()},
    "child": lambda net, holder: nn.ModuleDict({"net": net, "slow": holder}).state_dict(),
    "pickled": lambda net, holder: {"ema": holder},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_holder_of_ema_pytorch_gives_its_average(net, layout):
    holder = holder_of(net)
    torch.save(LAYOUTS[layout](net, holder), "c.pt")
    assert_same(sr.load_weights("c.pt", name="ema"), holder.ema_model.state_dict())
    assert_same(sr.load_weights("c.pt", Net(), name="ema"), holder.ema_model.state_dict())


def test_a_holder_in_a_file_of_its_own(net):
    holder = holder_of(net)
    torch.save(net.state_dict(), "pytorch_model.bin")
    torch.save(holder.state_dict(), "model_ema.bin")
    assert_same(sr.load_weights(".", name="ema"), holder.ema_model.state_dict())


def test_a_holder_without_an_average_is_an_error(net):
    from ema_pytorch import EMA

    torch.save({"ema": EMA(net, lazy_init_ema=True).state_dict()}, "c.pt")
    with pytest.raises(CheckpointError, match="no averaged weights yet"):
        sr.load_weights("c.pt", name="ema")


@pytest.mark.parametrize("name", ["ema", "slow", None])
def test_a_tracked_holder(net, name):
    holder = holder_of(net)
    with sr.Run("run") as run:
        if name is None:
            run.track(system=nn.ModuleDict({"net": net, "slow": holder}))
        else:
            run.track(model=net, **{name: holder})
        list(run.steps(steps=1))
    assert_same(sr.load_weights("run", Net(), name="ema"), holder.ema_model.state_dict())
    assert_same(sr.load_weights("run", holder_of(Net()), name="ema"), holder.state_dict())
    if name is not None:
        assert_same(sr.load_weights("run"), net.state_dict())
