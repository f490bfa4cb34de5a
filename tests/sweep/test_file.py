import contextlib
import json
import os
import unicodedata
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadyrun._nested import same
from steadyrun._sweep._file import read_points
from steadyrun.config import load
from steadyrun.config._overrides import SWEPT_VARIABLE, UnknownKeyError
from steadyrun.config._save import inline
from steadyrun.errors import ConfigError
from tests.config.strategies import leaves, noise, texts, values


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def read(text, name="sweep.yaml"):
        (folder / name).write_bytes(text.encode(errors="surrogatepass"))
        return read_points(folder / name)

    return read


def received(point, defaults):
    with mock.patch.dict(os.environ, {SWEPT_VARIABLE: "\n".join(point.arguments)}):
        return load(defaults, point.arguments)


def test_pairs_crossed_with_seeds(read):
    points = read("zip: {batch: [32, 64], optim: {lr: [0.1, 0.2]}}\ngrid: {seed: [0, 1, 2]}")
    assert [point.arguments for point in points] == [
        [f"batch={batch}", f"optim.lr={lr}", f"seed={seed}"]
        for batch, lr in [(32, 0.1), (64, 0.2)]
        for seed in range(3)
    ]


def test_a_list_is_a_value_in_a_case_or_inside_an_axis(read):
    points = read("cases: [{betas: [0.9, 0.99]}, {}]\ngrid: {layers: [[1, 2]], epochs: 3}")
    assert [point.arguments for point in points] == [
        ["betas=[0.9, 0.99]", "layers=[1, 2]", "epochs=3"],
        ["layers=[1, 2]", "epochs=3"],
    ]


def test_prefixes_go_to_the_front_of_the_argument(read):
    [point] = read("grid: {optim: {+eps: [1]}, ++a: {b: [2]}, --lr: [3], data: /mnt/x}")
    assert point.arguments == ["+optim.eps=1", "++a.b=2", "--lr=3", "data=/mnt/x"]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("grid: {seed: [1], optim.lr: [1e-3], steps: [1e4]}", "sweep.yaml"),
        ("grid: {optim: {lr: [0.001]}, steps: 10_000, +seed: [1.0, 2]}", "sweep.yaml"),
        ("zip: {steps: [10000.0], optim: [{lr: 10E-4}]}\ncases: [{seed: 0x1}]", "sweep.yaml"),
        ('{"cases": [{"seed": 1, "steps": 1e4, "optim": {"lr": 1e-3}}]}', "sweep.json"),
        ("[grid]\nseed = [1]\nsteps = 10000\noptim.lr = [0.001]", "sweep.toml"),
    ],
)
def test_a_name_depends_only_on_the_settings(read, text, name):
    assert read(text, name)[0].name == "optim.lr=0.001,seed=1,steps=10000"


def test_names_never_change(read):
    """Users' finished runs are found by these."""
    points = read("grid: {a: [5e-6, -0.0, true, null, .inf, sgd, SGD, '1', x/é y, [1.0, b], {}]}")
    assert [point.name for point in points] == [
        "a=5e-06",
        "a=0",
        "a=true",
        "a=null",
        "a=inf",
        "a=sgd",
        "a=SGD,014e4841173f",
        "a=1,328c66e52f42",
        "a=x_é_y,aaea4367fbf6",
        "a=1_b,f8624351960a",
        "a=,c4d449065925",
    ]
    assert read("grid: {a: हिन्दी}")[0].name.startswith("a=हिन्दी,")
    assert read("cases: [{}]")[0].name == "defaults"


@given(texts | st.text(min_size=100, max_size=300), values, values)
def test_other_settings_get_another_safe_name(read, text, first, second):
    def name(value):
        return read(f"grid: {inline({'a': [value], 'b': [text]})}")[0].name

    with contextlib.suppress(ConfigError):  # {"x.y": 1, "x": 2} sets x twice
        names = name(first), name(second)
        assert names[0].casefold() != names[1].casefold() or same(first, second)
        assert all(len(each.encode()) < 200 for each in names)
        assert not {"Cc", "Zs", "Zl", "Zp"} & set(map(unicodedata.category, "".join(names)))
        assert not set("".join(names)) & set("/\\ '\"$*?:")


@settings(max_examples=300)
@given(leaves | st.lists(values, max_size=3), values)
def test_a_value_reads_back_the_same_or_is_refused(read, value, default):
    [point] = read(f"grid: {inline({'a': [value]})}")
    assert repr(received(point, {"a": None}).a) == repr(value)
    try:
        got = received(point, {"a": default}).a
    except ConfigError as error:
        assert not isinstance(default, str) or "${" in default
        assert "++a=" in str(error)
    else:
        if isinstance(default, bool) and isinstance(got, bool):
            assert got == (str(value).lower() in ("true", "yes", "on", "1"))
        elif isinstance(got, float) and isinstance(value, str):
            assert repr(got) == repr(float(value)) and value.isalpha()  # inf and nan
        else:
            assert same(got, value)


@pytest.mark.parametrize(
    ("written", "default", "expected"),
    [
        ("1e-3", None, 0.001),
        ("1e4", None, 10000.0),
        ("5E-6", "auto", 5e-6),
        ("'1e-3'", 0.1, "1e-3"),
        ("1e4", 10, 10000),
        ("16", "auto", 16),
        ("no", "en", "no"),
        ("[en, no]", ["de"], ["en", "no"]),
        ("[1, 2]", "auto", [1, 2]),
        ("off", True, False),
        ("'off'", True, False),
        ("off", None, False),
        ("{lr: 2}", {"lr": 0.1, "eps": 1}, {"lr": 2.0, "eps": 1}),
        ("{lr: 2}", None, {"lr": 2}),
    ],
)
def test_what_the_script_gets(read, written, default, expected):
    [point] = read(f"grid: {{on: [{written}]}}")
    assert repr(received(point, {"on": default})["on"]) == repr(expected)


def test_an_argument_that_the_user_typed_still_follows_the_type(monkeypatch):
    monkeypatch.setenv(SWEPT_VARIABLE, "a=1")
    assert load({"a": "x", "b": "x"}, ["b=007", "a=1"]) == {"a": 1, "b": "007"}


@pytest.mark.parametrize("text", ["grid: {optim.lrr: [1]}", "grid: {optim: [{lrr: 1}]}"])
def test_a_misspelt_key_is_still_refused(read, text):
    with pytest.raises(UnknownKeyError, match=r"Did you mean 'optim\.lr'"):
        received(read(text)[0], {"optim": {"lr": 0.1}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("grid: {lr: []}", "'lr' under grid is empty"),
        ("grid:\n  optim:\n    lr:\n", "'optim.lr' under grid is empty"),
        ("zip: {lr: []}", "'lr' under zip is empty"),
        ("grid:", "it is empty"),
        ("grid: [1]", "it is a list"),
        ("cases: []", "it is empty"),
        ("cases: {a: 1}", "it is a mapping"),
        ("cases: [{a: 1}, b]", "case 2 must"),
        ("zip: {a: [1, 2], b: [1, 2, 3]}", "'a' has 2, 'b' has 3"),
        ("zip: {a: [1], b: 1}", "'b' under zip is not a list"),
        ("gird: {a: [1]}", "unknown heading 'gird'. Did you mean 'grid'"),
        ("grid: {a: [1]}\nseed: [1, 2]", "unknown heading 'seed'"),
        ("grid: {a: [1e-3, 2, 0.001]}", "entries 1 and 3 of 'a' under grid are duplicates"),
        ("grid: {a: [.nan, .nan]}", "duplicates"),
        ("zip: {a: [1, 1], b: [2, 2.0]}", "duplicates"),
        ("cases: [{a.b: 1, c: 2}, {c: 2, a: {b: 1}}]", "duplicates"),
        ("grid: {a.b: [1], a: {b: [2]}}", "'a.b' is set twice"),
        ("grid: {a: [1]}\ncases: [{+a: 2}]", "'a' is set twice"),
        ("grid: {a: [1], a.b: [2]}", "set twice"),
        ("grid: {a.b: [1], a: [2]}", "set twice"),
        ("cases: [{a: 1, a.b: 2}]", "set twice"),
        ("grid: {a=b: [1]}", "cannot be the key"),
        ("cases: [{lr:0.1}]", "cannot be the key"),
        ("grid: {null: [1]}", "not text"),
        ("grid: {a: [[!!binary YQ==]]}", "binary"),
        (f"grid: {{a: [{{? {'k' * 2000}: 1}}]}}", "too long"),
        (f"grid: {{? 0x{'f' * 3900}: [1]}}", "too long"),
        (f"grid: {{a: [0x{'f' * 3400}]}}", "huge number"),
        (f"grid: {{a: {[*range(1001)]}, b: {[*range(100)]}}}", "100,100 points"),
        (json.dumps({"grid": {f"k{i}": [0, 1] for i in range(20_000)}}), r"about 10\^6021 points"),
        (json.dumps({"grid": {f"k{i}": [0, 1][: 1 + (i < 16)] for i in range(99)}}), "settings in"),
    ],
    ids=lambda value: value[:40],
)
def test_mistakes(read, text, message):
    with pytest.raises(ConfigError, match=rf"sweep\.yaml: .*{message}"):
        read(text)


keys = st.sampled_from(["a", "b", "a.b", "+a", "--b", "grid", 1, 1.5, True]) | texts
bodies = st.recursive(
    leaves | st.binary(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=10,
)
headings = st.sampled_from(["grid", "zip", "cases"])
files = st.dictionaries(headings, bodies | st.dictionaries(keys, bodies, max_size=2)).map(inline)
starts = st.sampled_from(["", "grid: ", "grid:\n  a: ", "zip:\n  a: [", "cases:\n- ", "cases: [{"])


@settings(max_examples=300, deadline=2000)
@given(files | st.builds(str.__add__, starts, noise))
def test_any_file_gives_points_or_our_error_quickly(read, text):
    with contextlib.suppress(ConfigError):
        points = read(text)
        assert len({point.name for point in points}) == len(points) > 0
        for point in points:
            assert not point.name.startswith((".", "-"))
            assert all(argument.isprintable() for argument in point.arguments)
