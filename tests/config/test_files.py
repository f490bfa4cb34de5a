import argparse
import collections
import contextlib
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from steadyrun.config import load
from steadyrun.config._files import read_file
from steadyrun.errors import ConfigError
from tests.config.strategies import noise

LIKE_OMEGACONF = r"""
numbers: [1e-3, 1e4, 5E-6, 1_000, 1., .5, -.5, 0x1F, 0b11, -.inf, .nan, !!float 20000, "1e-3"]
words: [yes, No, OFF, oN, y, ~, None, 2024-01-01, 1.2.3, !!str 1, !!binary aGk=]
empty:
2: number
true: bool
base: &base {a: 1, b: {c: 2}}
other: &other {a: 3, d: 4}
merged:
  d: 5
  <<: [*base, *other]
block: |
  two
  lines
copy: ${base}
text: ${base.b.c}/${numbers[1]}/${words.0}
nested: {which: a, value: "${base.${.which}}", through: "${copy.b}"}
escaped: \${base}
environment: ${oc.env:STEADYRUN_UNSET,fallback}
selected: ${oc.select:base.z,${oc.dict.keys:base}}
values: ${oc.dict.values:other}
"""


def test_values_are_those_of_omegaconf(write):
    path = write(LIKE_OMEGACONF)
    for resolve in (True, False):
        expected = OmegaConf.to_container(OmegaConf.load(path), resolve=resolve)
        # OmegaConf 2.4 orders merged keys differently. Ours keep 2.3's order under either.
        merged = expected["merged"]
        expected["merged"] = {key: merged[key] for key in sorted(merged, key="adb".index)}
        assert repr(load(path, resolve=resolve)) == repr(expected)


@settings(max_examples=300)
@given(st.from_regex(r"[-+]?[1-9._][0-9_]{0,2}\.?[0-9_]{0,2}([eE][-+]?[0-9])?", fullmatch=True))
def test_numbers_are_those_of_omegaconf(tmp_path_factory, word):
    path = tmp_path_factory.getbasetemp() / "number.yaml"
    path.write_text(f"a: {word}")
    assert repr(load(path).a) == repr(OmegaConf.load(path).a)


def test_the_three_exceptions(write):
    cfg = load(write("time: 20:00:00\nid: 010\nmonth: 08\non: 1\nno: 2"))
    assert cfg == {"time": "20:00:00", "id": 10, "month": 8, "on": 1, "no": 2}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.yml", "a:\n  b: café\n"),
        ("c.JSON", '{\n\t"a": {"b": "café"}\n}'),
        ("c.toml", '[a]\nb = "café"\n'),
    ],
)
def test_files_as_people_save_them(write, name, text, encoding, newline):
    assert load(write(text.replace("\n", newline).encode(encoding), name)).a.b == "café"


@pytest.mark.parametrize("text", ["", "\n", "# nothing\n", "---\n", "\ufeff", "{}\n---\n"])
def test_an_empty_file_is_empty(write, text):
    assert load(write(text)) == {}


def test_a_mapping_with_another_tools_tag_gives_its_fields(write):
    assert load(write("decay: !PiecewiseDecay\n  gamma: 0.1")) == {"decay": {"gamma": 0.1}}


def test_toml_dates_are_text(write):
    assert load(write("day = 2024-01-31", "c.toml")).day == "2024-01-31"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.yaml", "a:\n\tb: 1", "line 2.*tab"),
        ("c.yaml", "a: 1\nb: café\n".encode("cp1252"), "line 2.*legacy encoding"),
        ("c.yaml", "a: 1".encode("utf-16-le"), "line 1.*byte-order mark.*Save it as UTF-8"),
        ("c.json", "{}".encode("utf-16-be"), "line 1.*byte-order mark.*Save it as UTF-8"),
        ("c.yaml", "a: 1\n---\nb: 2", "line 2.*second document"),
        ("c.yaml", "a:\n  b: 1\n  'b': 2", "line 3: duplicate key 'b', first set on line 2"),
        ("c.yaml", "a: [1, 2\nb: 3", "line 2.*starts on line 1"),
        ("c.yaml", 'a: "C:\\Users"', "line 1.*single quotes"),
        ("c.yaml", "a: 1\nb: *nowhere", "line 2.*no anchor"),
        ("c.yaml", "a: &a [*a]", "line 1.*no anchor"),
        ("c.yaml", "a: 1\nb: \x01", r"line 2.*U\+0001"),
        ("c.yaml", "a: !include b.yaml", "line 1.*!include.*_base_"),
        ("c.yaml", "a: !!int x", "line 1.*!!int"),
        ("c.yaml", "a: {{ name }}", "line 1.*quotes"),
        ("c.yaml", "a:\n\xa0\xa0b: 1", "line 2.*no-break"),
        ("c.yaml", "a:\xa01\nb: 2", "line 2.*no-break"),
        ("c.yaml", "```yaml\na: 1\n```", "line 1.*Markdown"),
        ("c.yaml", "a: 1\n<<<<<<< HEAD\nb: 1\n", "line 3.*merge conflict"),
        ("c.toml", "a =\xa01", "line 1.*no-break"),
        ("c.yaml", "- 1", "line 1.*a list"),
        ("c.yaml", "lr:0.1", "line 1.*with the space"),
        ("c.json", '{"a": 1,\n}', "line [12].*no comma after"),
        ("c.json", '{"a": 1,\n\t"a": 2}', "line 2: duplicate key 'a'"),
        ("c.toml", "a = 1\na = 2\n", "line 2"),
    ],
)
def test_a_broken_file_gives_file_line_and_cause(write, name, content, message):
    with pytest.raises(ConfigError, match=f"{name}.*{message}"):
        load(write(content, name))


def test_a_file_that_cannot_be_opened(write):
    path = write("")
    with pytest.raises(ConfigError, match=r"no such file. Did you mean 'config\.yaml'"):
        load(path.with_suffix(".yml"))
    with pytest.raises(ConfigError, match="directory"):
        load(path.parent)


def test_objects_dumped_by_pyyaml_are_plain_data(write):
    settings = argparse.Namespace(
        paths=[Path("/a/b"), Path(), PureWindowsPath("C:/a")],
        ordered=collections.OrderedDict(b=(1, 2)),
        numpy=[np.float32(0.5), np.int64(3), np.float32(2), np.bool_(True)],
        kind=Path,
    )
    assert load(write(yaml.dump(settings))) == {
        "paths": ["/a/b", ".", "C:\\a"],
        "ordered": {"b": [1, 2]},
        "numpy": [0.5, 3, 2.0, True],
        "kind": f"{Path.__module__}.Path",
    }


def test_arrays_and_tensors_dumped_by_pyyaml_are_lists(write):
    grid = np.arange(6).reshape(2, 3)
    arrays = [grid.astype(kind) for kind in ("?", ">i2", "u1", "f2", "f8", "U2", object)]
    arrays += [grid.T, grid.T.astype(object), grid[:, ::2], grid[:0], np.array(3), np.str_("é")]
    tensor = torch.tensor(grid)
    arrays += [tensor.to(kind) for kind in (torch.bool, torch.int32, torch.bfloat16, torch.half)]
    arrays += [tensor.T[1:], tensor[1, 1], tensor[:0], torch.nn.Parameter(tensor / 4)]
    loaded = load(write(yaml.dump({"arrays": arrays})))
    assert repr(loaded.arrays) == repr([array.tolist() for array in arrays])
    with pytest.raises(ConfigError, match=r"line 1.*does not fit"):
        load(write(yaml.dump({"a": np.zeros((10**9, 0))})))


def test_python_tags_run_nothing(write, tmp_path):
    text = f"""
    made: !!python/object/apply:os.mkdir ['{tmp_path / "marker"}']
    path: !!python/object/apply:gone.io.CustomPath a/b
    args: !!python/object/new:easydict.EasyDict {{dictitems: {{lr: 1e-3}}}}
    """
    cfg = load(write(text))
    assert cfg == {"made": str(tmp_path / "marker"), "path": "a/b", "args": {"lr": 0.001}}
    assert not (tmp_path / "marker").exists()


def test_bases_merge_in_order_from_the_folder_of_each_file(write):
    write("a: {x: 1, y: 1, z: 1}\nl: [1, 2]\nout: ${name}", "base/root.yaml")
    write("_BASE_: root.yaml\na: {y: 2}", "base/one.yaml")
    write('{"a": {"y": 3, "z": 3}}', "two.json")
    path = write("_base_: [base/one.yaml, two.json]\na: {z: 4}\nl: [3]\nname: n")
    assert load(path, ["a.x=5"]) == {
        "a": {"x": 5, "y": 3, "z": 4},
        "l": [3],
        "out": "n",
        "name": "n",
    }
    assert read_file(path)["_base_"] == ["base/one.yaml", "two.json"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("_base_: other.yaml", r"cycle, .*config\.yaml -> .*other\.yaml -> .*config\.yaml"),
        ("_base_: gone.yaml", r"gone\.yaml: no such file.*`_base_` of .*config\.yaml"),
        ("_base_: {a: 1}", "takes a file name"),
        ("a: {b: '${c}'}", r"cannot resolve 'a\.b'.*'c' not found"),
        ("a: ${unregistered:x}", "cannot resolve 'a'.*resolve=False"),
        ("a: ${b", "cannot resolve 'a'"),
        ("a: ${b}\nb: ${a}", "cannot resolve 'a'.*([Rr]ecursive|cycle)"),
        ("a: {x: '${b}'}\nb: {y: '${a}'}", "hold themselves"),
        ("a:\n  b: ???\nc: '???'", r"no value was given for a\.b, c"),
    ],
)
def test_wrong_includes_and_interpolations(write, text, message):
    write("_base_: config.yaml", "other.yaml")
    with pytest.raises(ConfigError, match=message):
        load(write(text))


def test_required_values_and_hydra_defaults(write):
    path = write("defaults:\n  - model: ???\nn: ???")
    assert load(path, ["n=3"]) == {"defaults": [{"model": "???"}], "n": 3}
    assert load(path, resolve=False).n == "???"


def test_verbatim_text_can_be_referred_to(write):
    cfg = load(write("a: !!str ${x}\nb: ${a}\nc: <${a}>\nd: !!str ???\ne: ${d}"))
    assert cfg == {"a": "${x}", "b": "${x}", "c": "<${x}>", "d": "???", "e": "???"}
    assert {type(value) for value in cfg.values()} == {str}
    assert load({"a": "${b}", "b": "\\${c}", "c": 1}) == {"a": "${c}", "b": "${c}", "c": 1}


def test_aliases_and_interpolations_are_separate_copies(write):
    cfg = load(write("a: &a {x: [1]}\nb: *a\nc: ${b}"), ["a.x.0=2"])
    cfg.c.x.append(3)
    assert cfg == {"a": {"x": [2]}, "b": {"x": [1]}, "c": {"x": [1, 3]}}


@settings(max_examples=1500)
@given(
    noise.map(str.encode) | noise.map("a: {}".format).map(str.encode) | st.binary(max_size=12),
    st.sampled_from([".yaml", ".yaml", ".yaml", ".json", ".toml"]),
)
def test_any_file_loads_or_raises_our_error(tmp_path_factory, content, suffix):
    path = tmp_path_factory.getbasetemp() / f"noise{suffix}"
    path.write_bytes(content)
    with contextlib.suppress(ConfigError):
        assert isinstance(load(path), dict)
