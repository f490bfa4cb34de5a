import copy
import math
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from steadyrun._nested import same
from steadyrun.config import Config, convert, diff, flatten, sort_keys, unflatten
from steadyrun.config._trees import merge
from tests.config.strategies import configs

names = st.sampled_from("abc")
trees = st.dictionaries(
    names, st.recursive(st.integers(0, 2) | st.just([1]), lambda v: st.dictionaries(names, v))
)


@given(trees, st.sampled_from([".", "/", "__"]))
def test_unflatten_undoes_flatten(tree, sep):
    flat = flatten(tree, sep)
    assert not any(isinstance(value, dict) and value for value in flat.values())
    assert unflatten(flat, sep) == tree


def test_flatten_keys_and_exclusions():
    assert flatten({0: {"x": 1}, "": {"y": 2}}) == {"0.x": 1, ".y": 2}
    tree = {"engine": {"workers": 1, "gpu": {"n": 2}}, "task": {"workers": 3}}
    assert list(flatten(tree, exclude="engine.workers")) == ["engine.gpu.n", "task.workers"]
    assert list(flatten(tree, exclude=["engine"], prefix="a.")) == ["a.task.workers"]
    assert list(flatten(tree, "/", exclude=["*.workers"])) == ["engine/gpu/n"]


@pytest.mark.parametrize("tree", [{"a.b": 1, "a": {"b": 2}}, {0: 1, "0": 2}])
def test_flatten_refuses_a_collision(tree):
    with pytest.raises(ValueError, match="both flatten to"):
        flatten(tree)


@pytest.mark.parametrize("flat", [{"a": 1, "a.b": 2}, {"a.b": 2, "a": {}}])
def test_unflatten_refuses_a_collision(flat):
    with pytest.raises(ValueError, match="'a' has a value"):
        unflatten(flat)


@given(trees, trees)
def test_a_diff_holds_all_the_changes_and_only_those(custom, default):
    changes = diff(custom, default)
    assert merge(default, changes) == merge(default, custom)
    unchanged = flatten(default)
    for name, value in flatten(changes).items():
        assert flatten(custom)[name] == value
        assert name not in unchanged or unchanged[name] != value


@given(configs)
def test_nothing_differs_from_its_copy(tree):
    assert diff(tree, copy.deepcopy(tree)) == {}


def test_diff_equality():
    alike = {"a": float("nan"), "b": (1, [math.nan]), "c": 1, "d": np.arange(2)}
    assert diff(alike, {"a": math.nan, "b": [1, (math.nan,)], "c": 1.0, "d": [0, 1]}) == {}
    unlike = {"a": True, "b": [0], "c": None, "d": {}, "e": "1"}
    assert diff(unlike, {"a": 1, "b": [False], "d": 0, "e": 1}) == unlike
    with pytest.raises(TypeError, match="`default` must be a mapping, not NoneType"):
        diff({}, None)


@given(configs)
def test_sorting_changes_only_the_order(tree):
    assert same(sort_keys(tree), tree, exact=True)
    assert list(sort_keys(dict(reversed(tree.items())))) == list(sort_keys(tree))


def test_sort_keys_with_mixed_types():
    ordered = sort_keys(Config(z=[{None: 0, "a": 0, 10: 0, 2.5: 0}]))
    assert list(ordered.z[0]) == [2.5, 10, "a", None]


def test_convert_reaches_every_depth_and_changes_nothing_given():
    point = namedtuple("point", "x")
    tree = {"a": [Path("p"), {"b": point(Path("q"))}], "c": ((1, (2,)),)}
    assert convert(tree, Path, str)["a"] == ["p", {"b": point("q")}]
    assert convert(tree, tuple, list)["c"] == [[1, [2]]]
    assert tree["a"][0] == Path("p")


def test_the_lists_of_a_hydra_config_are_lists():
    tree = {"layers": [{"z": 1, "a": math.nan}], "flags": [True]}
    hydra = OmegaConf.create(tree)
    assert list(sort_keys(hydra)["layers"][0]) == ["a", "z"]
    assert convert(hydra, int, str)["layers"][0]["z"] == "1"
    assert diff(hydra, tree) == diff(tree, hydra) == {}
    assert diff(hydra, tree | {"flags": [1]}) == {"flags": [True]}


def test_a_bool_is_no_int_in_a_union_either():
    assert convert([True, 1, 0.5], int | float, str) == [True, "1", "0.5"]
