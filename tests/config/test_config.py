import copy
import json
import pickle
from collections import OrderedDict

import pytest

from steadyrun.config import Config


def test_attributes_and_items_are_one_at_every_depth():
    cfg = Config({"a": {"layers": [{"width": 1}]}}, self=0)
    cfg.a.layers[0].width = 2
    cfg.b = {"c": 3}
    cfg.update(d={"e": 4})
    cfg.setdefault("f", {"g": 5})
    cfg |= {"h": {"i": 6}}
    assert (cfg["a"]["layers"][0]["width"], cfg.b.c, cfg.d.e, cfg.f.g, cfg.h.i) == (2, 3, 4, 5, 6)
    assert (cfg | {"j": {"k": 7}}).j.k == 7
    del cfg.b
    assert not hasattr(cfg, "b")
    assert "d" in dir(cfg)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda cfg: pickle.loads(pickle.dumps(cfg))])
def test_clones_are_independent(clone):
    cfg = Config(a={"b": [1]})
    clone(cfg).a.b.append(2)
    assert clone(cfg).a.b == cfg.a.b == [1]


def test_it_is_a_real_dict():
    cfg = Config(items=1, a={"b": 2})
    assert json.loads(json.dumps(cfg)) == dict(**cfg) == {"items": 1, "a": {"b": 2}}
    assert cfg.copy().a.b == 2
    assert cfg.get("missing") is None


def test_a_missing_key_suggests_the_nearest():
    cfg = Config(optim={"lr": 1})
    with pytest.raises(AttributeError, match="Did you mean 'lr'"):
        _ = cfg.optim.lrr
    with pytest.raises(KeyError, match="Did you mean 'optim'"):
        cfg["optimizer"]


def test_ordered_dicts_get_attributes_too():
    assert Config(OrderedDict(a=OrderedDict(b=[OrderedDict(c=1)]))).a.b[0].c == 1
