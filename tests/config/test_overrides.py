import argparse
import contextlib
import copy
import math
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from steadyrun.config import diff, load
from steadyrun.config._overrides import UnknownKeyError, format_override
from steadyrun.errors import ConfigError
from tests.config.strategies import AWKWARD, noise, texts, values

DEFAULTS = {
    "optim": {"lr": 0.1, "betas": [0.9, 0.99]},
    "steps": 10,
    "amp": True,
    "dry_run": False,
    "lang": "en",
    "langs": ["en"],
    "resume": None,
    "layers": [{"width": 1}, {"width": 2}],
    "weights": {0: 1.0, "val.loss": 1.0},
}


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        (["optim.lr=1e-3"], {"optim": {"lr": 0.001}}),
        (["--optim.lr=5E-6"], {"optim": {"lr": 5e-6}}),
        (["--optim.lr", "-.5"], {"optim": {"lr": -0.5}}),
        (["optim.lr=1"], {"optim": {"lr": 1.0}}),
        (["optim.lr=inf"], {"optim": {"lr": math.inf}}),
        (["optim={lr: 2}"], {"optim": {"lr": 2.0}}),
        (["steps=0.5"], {"steps": 0.5}),
        (["steps=1.0"], {"steps": 1.0}),
        (["steps=1e4"], {"steps": 10000}),
        (["steps=1", "--", "steps=1_000"], {"steps": 1000}),
        (["steps=None"], {"steps": None}),
        (["++steps=auto"], {"steps": "auto"}),
        (["steps='7'"], {"steps": "7"}),
        (["amp=off"], {"amp": False}),
        (["amp='off'"], {"amp": False}),
        (["--amp", "0"], {"amp": False}),
        (["--dry-run", "steps=1"], {"steps": 1, "dry_run": True}),
        (["--dry_run"], {"dry_run": True}),
        (["lang=null"], {"lang": None}),
        (["lang='null'"], {"lang": "null"}),
        (["++lang=16"], {"lang": 16}),
        (["--lang", "a=b"], {"lang": "a=b"}),
        (["lang=${steps}x"], {"lang": "10x"}),
        (["steps=${optim.lr}"], {"steps": 0.1}),
        (["langs=[no, 1e3]"], {"langs": ["no", "1e3"]}),
        (["langs=no"], {"langs": ["no"]}),
        (["langs=[]"], {"langs": []}),
        (["+langs.1=de"], {"langs": ["en", "de"]}),
        (["optim.betas=(0, 0.5)"], {"optim": {"betas": [0.0, 0.5]}}),
        (["optim.betas=0.1,0.5"], {"optim": {"betas": [0.1, 0.5]}}),
        (["optim.betas[-1]=0.5"], {"optim": {"betas": [0.9, 0.5]}}),
        (["layers.0.width=3"], {"layers": [{"width": 3}, {"width": 2}]}),
        (["weights.0=2", "weights.val.loss=3"], {"weights": {0: 2.0, "val.loss": 3.0}}),
        (["resume=1e4"], {"resume": 10000.0}),
        (["resume=*.pt #1: x"], {"resume": "*.pt #1: x"}),
        (["+resume.from.step=[1, {a: b}]"], {"resume": {"from": {"step": [1, {"a": "b"}]}}}),
        (["+lang=007"], {"lang": "007"}),
        ("steps=3", {"steps": 3}),
        ({"optim": {"lr": 1}, "lang": Path("p")}, {"optim": {"lr": 1.0}, "lang": "p"}),
        ({"optim.lr": "1e-3", "amp": "off"}, {"optim": {"lr": 0.001}, "amp": False}),
        ({"optim": {"+eps": 1}, "+new": {"a": 1}}, {"optim": {"eps": 1}, "new": {"a": 1}}),
    ],
)
def test_overrides_as_people_type_them(words, changes):
    defaults = copy.deepcopy(DEFAULTS)
    cfg = load(defaults, words)
    assert repr(diff(cfg, DEFAULTS)) == repr(changes)
    assert cfg.optim.keys() >= {"lr", "betas"}
    assert defaults == DEFAULTS


@pytest.mark.parametrize(
    "text",
    ["no", "1e-3", "007", "None", "", "a=b", "[a-z]*", "{a}", "dict(n=[1])", "'a' or 'b'", "a #1"],
)
def test_text_stays_text(text):
    assert load(DEFAULTS, [f"lang={text}"]).lang == text


@pytest.mark.parametrize("text", ['"Q": "A"', "'a' #'b'", "'a'\n---\n#'"])
def test_text_that_only_starts_and_ends_with_a_quote_stays_as_typed(text):
    assert load(DEFAULTS, [f"lang={text}"]).lang == text


@pytest.mark.parametrize(
    "target",
    ["data.alias", "data.langs[0]", "data.langs.0", ".near", "..data.lang", "..data.alias"],
)
def test_an_override_follows_chained_relative_and_indexed_references(target):
    data = {"lang": "en", "alias": "${.lang}", "langs": ["en"]}
    tree = {"data": data, "eval": {"near": "en", "lang": f"${{{target}}}"}}
    assert load(tree).eval.lang == "en"
    assert load(tree, ["eval.lang=no"]).eval.lang == "no"


@pytest.mark.parametrize("reference", ["${a}", "${b}", "${missing}", "${...n}"])
def test_an_override_mends_a_reference_that_leads_nowhere(reference):
    assert load({"a": reference, "b": "${a}", "n": "text"}, ["a=1"]).b == 1


def test_an_override_of_an_interpolation_follows_its_target():
    tree = {"lang": "en", "n": 1, "a": "${lang}", "b": "${n}", "c": "${lang}_${n}"}
    cfg = load(tree, ["a=no", "b=2", "c=3"])
    assert (cfg.a, cfg.b, cfg.c) == ("no", 2, "3")


@pytest.mark.parametrize(
    "overrides",
    [["optim.lrr=1"], ["--lr", "1"], ["optm.lr=1"], ["optim={lrr: 1}"], {"optim": {"lrr": 1}}],
)
def test_an_unknown_key_suggests_the_nearest(overrides):
    with pytest.raises(UnknownKeyError, match=r"Did you mean 'optim\.lr'\? To add it, write \+"):
        load(DEFAULTS, overrides)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["amp=offf"], "'amp'.*true or false"),
        (["steps=1O"], "'steps'.*a number, not '1O'"),
        (["steps="], "a number"),
        (["steps=yes"], "a number"),
        (["optim=sgd"], "a mapping"),
        (["steps", "=", "1"], "no space around"),
        (["--steps"], "no value"),
        (["--steps", "--amp"], "no value"),
        (["layers.2.width=1"], "a list of 2"),
        (["+steps.x=1"], "holds no keys"),
        (["+a..b=1"], "empty part"),
        (["+_base_=other.yaml"], "cannot include"),
        ({"+_BASE_": "other.yaml"}, "cannot include"),
        (["langs=[a,"], "override of 'langs'"),
    ],
)
def test_a_wrong_override_is_explained(words, message):
    with pytest.raises(ConfigError, match=message):
        load(DEFAULTS, words)


def test_wrong_argument_types():
    with pytest.raises(TypeError, match="not 1"):
        load(DEFAULTS, ["--steps", 1])
    with pytest.raises(TypeError, match="not NoneType"):
        load(None)


def test_objects_are_resolved_after_the_overrides():
    for kind in (OmegaConf.create, lambda items: argparse.Namespace(**items)):
        assert load(kind({"a": 1, "b": "${a}"}), ["a=2"]).b == 2


def test_a_branch_of_an_omegaconf_tree_sees_the_rest():
    assert load(OmegaConf.create({"n": 1, "model": {"width": "${n}"}}).model) == {"width": 1}


def test_help_lists_the_defaults(capsys):
    with pytest.raises(SystemExit) as stop:
        load({**DEFAULTS, "data": "???"}, ["nonsense", "--help"])
    assert stop.value.code == 0
    assert {"optim.lr=0.1", "resume=null", "data='???'"} <= set(capsys.readouterr().out.split())


@settings(max_examples=300)
@given(values, values)
def test_a_formatted_override_reads_back_exactly(value, current):
    assert repr(load({"a": None}, [format_override("a", value)]).a) == repr(value)
    assert repr(load({"a": current}, [format_override("++a", value)]).a) == repr(value)


@given(texts, st.dictionaries(texts, values, max_size=2))
def test_formatted_text_and_dicts_replace_their_like(text, items):
    cfg = load(DEFAULTS, [format_override("lang", text), format_override("optim", items)])
    assert repr((cfg.lang, cfg.optim)) == repr((text, items))


def test_formatted_overrides_are_what_a_person_would_type():
    for text in AWKWARD:
        assert load({"a": None}, [format_override("a", text)]).a == text
    written = [format_override("a", value) for value in (0.1, "sgd", "no", None, [1, 2])]
    assert written == ["a=0.1", "a=sgd", "a='no'", "a=null", "a=[1, 2]"]


starts = st.sampled_from(
    ["", "--", "+", "+a.", *(f"{key}{end}" for key in DEFAULTS for end in "=.")]
)


@settings(max_examples=1000)
@given(st.lists(st.builds(str.__add__, starts, noise), min_size=1, max_size=2))
def test_any_override_applies_or_raises_our_error(words):
    with contextlib.suppress(ConfigError):
        assert load(DEFAULTS, [word for word in words if word != "-h"]).keys() >= DEFAULTS.keys()
