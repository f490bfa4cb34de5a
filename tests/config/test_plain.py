import argparse
import dataclasses
import enum
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, settings
from omegaconf import OmegaConf

from steadyrun._nested import same
from steadyrun.config import Config, load, save, to_plain
from steadyrun.config._files import read_file
from steadyrun.errors import ConfigError
from tests.config.strategies import AWKWARD, configs


class Mode(str, enum.Enum):
    FAST = "fast"


@dataclasses.dataclass
class Settings:
    mode: Mode = Mode.FAST
    more: object = None


def test_every_kind_becomes_plain():
    pairs = [
        (
            Settings(more=argparse.Namespace(f=json.loads)),
            {"mode": "fast", "more": {"f": "json.loads"}},
        ),
        (OmegaConf.create({"a": [1], "b": "${a}", "c": "???"}), {"a": [1], "b": [1], "c": "???"}),
        (Config(a={Mode.FAST: Path("p"), np.int64(1): (2,)}), {"a": {"fast": "p", 1: [2]}}),
        ([np.float64(0.5), np.longdouble(2), np.bool_(1), np.str_("s")], [0.5, 2.0, True, "s"]),
        (np.eye(1), [[1.0]]),
        ({"b", 10, "a", 9}, [9, 10, "a", "b"]),
        (
            [torch.bfloat16, torch.device("cuda:1"), torch.Size([2])],
            ["torch.bfloat16", "cuda:1", [2]],
        ),
        ([torch.relu, Settings], ["torch.relu", f"{__name__}.Settings"]),
    ]
    for value, expected in pairs:
        assert same(to_plain(value), expected, exact=True)


def test_what_has_no_plain_form_is_named():
    with pytest.raises(TypeError, match=r"'a\.0\.b' is of type Tensor"):
        to_plain({"a": [{"b": torch.zeros(1)}]})
    with pytest.raises(ValueError, match="Two keys both become 'p'"):
        to_plain({"p": 1, Path("p"): 2})
    with pytest.raises(ConfigError, match=r"Cannot resolve 'a\.b'"):
        to_plain(OmegaConf.create({"a": {"b": "${c}"}}))
    cycle = {}
    cycle["a"] = cycle
    with pytest.raises(ConfigError, match="hold themselves"):
        to_plain(cycle)


def check_round_trip(tree, path):
    save(tree, path)
    text = path.read_text(encoding="utf-8")
    for read in (load(path), load(path, resolve=False), read_file(path), yaml.safe_load(text)):
        assert repr(read) == repr(tree)


@settings(max_examples=200)
@given(configs)
def test_save_then_load_is_the_identity(tmp_path_factory, tree):
    check_round_trip(tree, tmp_path_factory.getbasetemp() / "saved.yaml")


def test_awkward_text_survives_as_key_and_value(tmp_path):
    check_round_trip({text: text for text in AWKWARD}, tmp_path / "new" / "config.yaml")


def test_saved_text_is_ordinary(tmp_path):
    save({"lr": 1e-5, "none": None, "name": "café", "tag": "1e-3"}, tmp_path / "c.yaml")
    text = (tmp_path / "c.yaml").read_text(encoding="utf-8")
    assert text == "lr: 1.0e-05\nnone: null\nname: café\ntag: '1e-3'\n"


def test_a_refused_save_leaves_the_old_file(write):
    path = write("a: 1")
    for config in ({"a": object()}, [1]):
        with pytest.raises(TypeError):
            save(config, path)
    with pytest.raises(ValueError, match="only YAML"):
        save({}, path.with_suffix(".json"))
    assert list(path.parent.iterdir()) == [path]
    assert path.read_text() == "a: 1"


@pytest.mark.parametrize("read", [load, read_file])
def test_keys_that_save_had_to_tag_come_back_as_plain_text(tmp_path, read):
    tree = {"a": {"_base_": 1, "b": [{"${x}": 2}]}}
    save(tree, tmp_path / "a.yaml")
    found = read(tmp_path / "a.yaml")
    assert found == tree
    assert {type(key) for key in (*found["a"], *found["a"]["b"][0])} == {str}
