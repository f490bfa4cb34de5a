import pytest
import torch
from torch import nn

from steadyrun import optim


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4))
        self.temperature = nn.Parameter(torch.ones(()))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.ones(3, 4))
        self.position_mix = nn.Parameter(torch.ones(3, 4))
        self.embed = nn.Embedding(4, 4)
        self.blocks = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.custom = Gain()
        self.bias_table = nn.Linear(4, 4, bias=False)
        self.score = nn.Linear(4, 1, bias=False)
        self.tied = nn.Linear(4, 4, bias=False)
        self.tied.weight = self.embed.weight

    def no_weight_decay(self):
        return {"position"}

    def no_weight_decay_keywords(self):
        return {"table"}


def names(groups):
    return [" ".join(group["names"]) for group in groups]


@pytest.mark.parametrize(
    "wrap", [lambda m: m, nn.DataParallel, lambda m: torch.compile(m, backend="eager")]
)
def test_each_trainable_parameter_is_in_exactly_one_group(wrap):
    groups = optim.build_param_groups(wrap(model := Net()), 0.1)
    assert names(groups) == [
        "position blocks.0.bias blocks.1.bias custom.gain custom.temperature bias_table.weight",
        "position_mix embed.weight blocks.0.weight blocks.1.weight score.weight",
    ]
    for group in groups:
        assert [*map(id, group["params"])] == [id(model.get_parameter(n)) for n in group["names"]]
    assert [g["weight_decay"] for g in torch.optim.AdamW(groups).param_groups] == [0, 0.1]


def test_an_inner_module_spares_its_own_and_a_tied_name_counts():
    model = nn.Sequential(Net())
    model[0].no_weight_decay = lambda: ["position", "tied"]
    assert {"0.position", "0.embed.weight"} < {*optim.build_param_groups(model)[0]["names"]}


def test_the_optimizers_own_decay_applies_and_other_groups_can_join():
    groups = optim.build_param_groups(nn.Linear(2, 2, bias=False))
    opt = torch.optim.AdamW([*groups, {"params": Gain().parameters()}], weight_decay=0.3)
    assert [group["weight_decay"] for group in opt.param_groups] == [0, 0.3, 0.3]


def test_layer_decay():
    model = Net()
    groups = optim.build_param_groups(model, 0.1, lr=8, layer_decay=0.5)
    rates = {name: group["lr"] for group in groups for name in group["names"]}
    chosen = ["embed.weight", "blocks.0.bias", "blocks.1.weight", "score.weight"]
    assert [rates[name] for name in chosen] == [1, 2, 4, 8]
    assert (len(rates), groups[0]["lr"]) == (11, 8)
    groups = optim.build_param_groups(model, lr=8, layer_decay=0.5, layers=[model.blocks])
    assert [group["lr"] for group in groups] == [8, 8, 4, 4, 2, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer_decay": 0.5}, "pass lr"),
        ({"layer_decay": 0.5, "lr": 1}, "Pass layers"),
        ({"layer_decay": 0.5, "lr": 1, "layers": [Gain()]}, "modules of this model"),
        ({"layers": []}, "no effect"),
        ({"weight_decay": -1}, "at least 0"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        optim.build_param_groups(Gain(), **options)


def test_the_table_leaves_out_frozen_and_tied_parameters():
    table = optim.describe_parameters(Net())
    assert "frozen" not in table
    assert "tied" not in table
    assert table.endswith("105 of 125 values are trainable (84.0%)")
    assert optim.describe_parameters(nn.ReLU()).endswith("0 of 0 values are trainable (0.0%)")
