import copy
from fractions import Fraction
from pathlib import Path

import hydra.utils
import pytest
from omegaconf import OmegaConf

from steadyrun.config import import_object, instantiate
from steadyrun.errors import ConfigError


def test_import_object(write, monkeypatch):
    write("from fixture_package.make import make", "fixture_package/__init__.py")
    write("def make(): return 1", "fixture_package/make.py")
    write("zero = 0", "fixture_package/unloaded.py")
    monkeypatch.syspath_prepend(write("import a_gone_module", "fixture_package/bad.py").parents[1])
    assert import_object("fixture_package.make")() == 1
    assert import_object("fixture_package.make.make")() == 1
    assert import_object("fixture_package.unloaded:zero") == 0
    assert import_object("pathlib.Path.cwd")() == Path.cwd()
    with pytest.raises(ConfigError, match="No module named 'a_gone_module'"):
        import_object("fixture_package.bad.Thing")


@pytest.mark.parametrize(
    ("name", "message"),
    [("json.lods", "Did you mean 'loads'"), ("gone.A", "no module 'gone'"), (".a", "dotted name")],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(ConfigError, match=message):
        import_object(name)


def test_nested_specs_are_built_and_the_spec_is_unchanged():
    half = {"kind": "fractions.Fraction", "numerator": 1, "denominator": 2}
    spec = {"kind": "dict", "parts": [half], "schedule": {"kind": "cosine"}, "a": 1}
    original, passed = copy.deepcopy(spec), {"kind": "left.alone"}
    built = instantiate(spec, "kind", a=passed)
    assert built == {"parts": [Fraction(1, 2)], "schedule": {"kind": "cosine"}, "a": passed}
    assert built["a"] is passed
    built["schedule"].clear()
    assert spec == original


def test_hydra_specs_give_what_hydra_gives():
    spec = OmegaConf.create(
        {
            "_target_": "builtins.dict",
            "_convert_": "all",
            "type": "an.argument",
            "n": 3,
            "third": {"_target_": "fractions.Fraction", "_args_": [1, "${n}"]},
            "lazy": {"_target_": "builtins.dict", "_recursive_": False, "a": {"_target_": "x.y"}},
            "parse": {"_target_": "builtins.int", "_partial_": True, "base": 2},
        }
    )
    ours, theirs = instantiate(spec), hydra.utils.instantiate(spec)
    assert ours.pop("parse")("11") == theirs.pop("parse")("11") == 3
    assert ours == theirs


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        ({"type": "fractions.Fractoin"}, "Did you mean 'Fraction'"),
        ({"type": "fractions.Fraction", "numerater": 1}, "Did you mean 'numerator'"),
        ({"type": "math.pi"}, "not a class or function"),
    ],
)
def test_an_error_names_the_config_key(inner, message):
    with pytest.raises(ConfigError, match=rf"'parts\.0\.type'.*{message}"):
        instantiate({"type": "dict", "parts": [inner]})


def test_a_spec_needs_a_type():
    with pytest.raises(ConfigError, match=r"'type' or '_target_'.*\['name'\]"):
        instantiate({"name": "dict"})
