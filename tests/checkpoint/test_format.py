"""`sr.checkpoint.save` and `load`, and the files between them."""

import errno
import json
import math
import os
import shutil
import stat
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import make_dataclass
from datetime import datetime, timedelta
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import steadyrun as sr
from steadyrun._format import _manifest
from steadyrun._format._manifest import read_manifest
from steadyrun._tensors import _files
from steadyrun.checkpoint._reader import Reader
from steadyrun.errors import CheckpointError, DamagedCheckpointError, SaveError, StateError
from tests.support.bits import bits, contents, flip_bit

DTYPES = "bool uint8 uint16 int8 int16 int32 int64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz"
DTYPES += " bfloat16 float16 float32 float64 complex64 complex128"


def everything():
    base = torch.arange(24.0).view(2, 3, 4)
    return {
        "dtypes": {name: base.to(getattr(torch, name)) for name in DTYPES.split()},
        "views": [base[1], base[..., ::2], base.mT, base[:1, :1, 1], base[0, 0].expand(3, 4)],
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "empty": [torch.empty(0), torch.empty(2, 0, dtype=torch.int16)],
        "scalars": [torch.tensor(math.nan), torch.tensor(True), torch.tensor(-0.0).double()],
        "sparse": torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 2, 3], (2,), check_invariants=True),
        "numpy": [
            *(np.float32(1.5), np.float64("inf"), np.int8(-3), np.bool_(True), np.str_("é")),
            *(np.array(2.0), np.zeros((0, 2)), np.arange(600).reshape(20, 30)[::2].T),
            np.arange(99, dtype=">i4"),
            np.array(["2020-01-01"], dtype="datetime64[D]"),
            np.ones(40, dtype=[("a", "f4", (2,)), ("b", "u1")]),
            np.dtype("f2"),
        ],
        "plain": [None, True, 2**100, -0.0, math.nan, -math.inf, 1e-320, "\ud800", b"\0", 1j],
        "containers": [(), (1, [2]), {3, "a"}, frozenset({(1, 2)}), deque([1], 5), range(2, 9, 3)],
        "mappings": [
            Counter("aab"),
            OrderedDict(b=1, a=2),
            defaultdict(list, a=[1]),
            {"$": "dict"},
        ],
        "keys": {1: "int", "1": "text", (1, 2): "tuple", None: 0, 1.5: 0},
        "others": [Path("a/b"), Fraction(1, 3), datetime(2020, 1, 2), timedelta(1, 2, 3)],
        "torch": [torch.bfloat16, torch.device("cpu"), torch.Size([2])],
        "config": sr.config.Config({"a": {"b": 1}}),
        "same/key": torch.ones(1),
        "same": {"key": torch.zeros(1)},
        "__metadata__": torch.ones(2),
        7: torch.ones(3),
    }


def read(folder):
    return Reader(read_manifest(folder)).read()


@pytest.mark.parametrize("load", [sr.checkpoint.load, read])
def test_everything_comes_back_as_its_own_type(tmp_path, load):
    sr.checkpoint.save(tmp_path, everything())
    assert bits(load(tmp_path)) == bits(everything())


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=12,
)


@given(values)
def test_any_plain_value_comes_back(tmp_path_factory, value):
    folder = tmp_path_factory.getbasetemp() / "any-value"
    sr.checkpoint.save(folder, {"value": value})
    assert bits(sr.checkpoint.load(folder)["value"]) == bits(value)


@pytest.mark.parametrize("load", [sr.checkpoint.load, read])
def test_ties_layouts_and_parameters_are_kept(tmp_path, load):
    weight = torch.nn.Parameter(torch.randn(64, 64))
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    versions = torch.nn.BatchNorm1d(1).state_dict()
    sr.checkpoint.save(tmp_path, {"a": weight, "b": weight, "image": image, "bn": versions})
    state = load(tmp_path)
    assert state["a"] is state["b"] and isinstance(state["a"], torch.nn.Parameter)
    assert state["image"].stride() == image.stride() and torch.equal(state["image"], image)
    assert state["bn"]._metadata == versions._metadata
    assert sum(file.stat().st_size for file in tmp_path.glob("*.safetensors")) < 1.2 * weight.nbytes


def test_the_files_are_safetensors_and_strict_json_with_the_umasks_modes(tmp_path):
    before = os.umask(0o027)
    try:
        sr.checkpoint.save(tmp_path / "c", state := everything())
    finally:
        os.umask(before)
    (file,) = (tmp_path / "c").glob("*.safetensors")
    tensors = safetensors.torch.load_file(file)
    assert bits(tensors["dtypes/bfloat16"]) == bits(state["dtypes"]["bfloat16"])
    assert bits(tensors["views/2"]) == bits(state["views"][2])
    json.loads((tmp_path / "c/manifest.json").read_text(), parse_constant=pytest.fail)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "c").iterdir()} == {0o640}


def test_a_large_state_is_split_over_files(tmp_path, monkeypatch):
    monkeypatch.setattr(_files, "_FILE_BYTES", 1000)
    state = {str(i): torch.randn(60 * i) for i in range(8)}
    sr.checkpoint.save(tmp_path, state)
    assert len(list(tmp_path.glob("*.safetensors"))) == 6
    assert bits(sr.checkpoint.load(tmp_path)) == bits(read(tmp_path)) == bits(state)


def test_loaded_tensors_are_independent_of_the_files(tmp_path):
    sr.checkpoint.save(tmp_path / "c", {"x": torch.zeros(5000)})
    sr.checkpoint.load(tmp_path / "c")["x"].add_(1)
    loaded = sr.checkpoint.load(tmp_path / "c")["x"]
    sr.checkpoint.save(tmp_path / "c", {"x": loaded + 2})
    shutil.rmtree(tmp_path / "c")
    assert not loaded.any()


@pytest.mark.parametrize("load", [sr.checkpoint.load, read])
def test_a_flipped_bit_anywhere_is_found(tmp_path, load):
    sr.checkpoint.save(tmp_path, {"x": torch.ones(3), "y": torch.ones(1).half(), "step": 7})
    for file in tmp_path.iterdir():
        for position in range(file.stat().st_size):
            flip_bit(file, position)
            with pytest.raises(DamagedCheckpointError, match=file.name):
                load(tmp_path)
            flip_bit(file, position)
    assert load(tmp_path)["step"] == 7


def test_a_failed_save_leaves_the_one_that_was_there(tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sr.checkpoint.save(tmp_path, {"x": torch.ones(3)})
    before = contents(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(SaveError, match="No space left"):
        patch.setattr(os, "replace", full)
        sr.checkpoint.save(tmp_path, {"x": torch.zeros(3)})
    assert contents(tmp_path) == before
    sr.checkpoint.save(tmp_path, {"x": torch.zeros(3)})
    assert len(contents(tmp_path)) == 2
    assert not sr.checkpoint.load(tmp_path)["x"].any()


def test_other_peoples_files_are_left_alone(tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    sr.checkpoint.save(tmp_path, {"x": torch.ones(1)})
    assert (tmp_path / "model.safetensors").read_text() == "mine"
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    with pytest.raises(CheckpointError, match="steadyrun did not write"):
        sr.checkpoint.save(tmp_path, {})


@pytest.mark.parametrize(
    "text",
    ['{"audio": "a.wav"}\n{"audio": "b.wav"}\n', '[{"file": "a"}]', '{"tensors": ["a"]}', "null"],
)
def test_another_tools_manifest_is_not_taken_for_a_damaged_one_of_ours(tmp_path, text):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(CheckpointError, match="steadyrun did not write"):
        sr.checkpoint.save(tmp_path, {})
    assert (tmp_path / "manifest.json").read_text() == text


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:7],
        lambda data: bytes(len(data)),
        lambda data: data.replace(b"steadyrun", b"steadyruN"),
        lambda data: data.replace(b"format", b"formaT"),
    ],
)
def test_a_checkpoint_with_a_damaged_manifest_is_replaced(tmp_path, damage):
    sr.checkpoint.save(tmp_path, {"x": torch.ones(1)})
    (tmp_path / "manifest.json").write_bytes(damage((tmp_path / "manifest.json").read_bytes()))
    sr.checkpoint.save(tmp_path, {"new": 1})
    assert sr.checkpoint.load(tmp_path) == {"new": 1}


def rewrite(folder, change):
    document = json.loads((folder / "manifest.json").read_text())
    del document["steadyrun_hash"]
    change(document)
    (folder / "manifest.json").write_bytes(_manifest.seal(document))


def test_a_newer_format_is_not_called_damage(tmp_path):
    sr.checkpoint.save(tmp_path, {})
    rewrite(tmp_path, lambda document: document.update(format=3))
    with pytest.raises(CheckpointError, match="Upgrade steadyrun") as caught:
        sr.checkpoint.load(tmp_path)
    assert not isinstance(caught.value, DamagedCheckpointError)


@pytest.mark.parametrize("name", ["../x.safetensors", "/x.safetensors", "a/x.safetensors", ".."])
def test_a_manifest_cannot_name_a_file_outside_its_folder(tmp_path, name):
    sr.checkpoint.save(tmp_path / "c", {"x": torch.ones(1)})
    shutil.copy(next((tmp_path / "c").glob("*.safetensors")), tmp_path / "x.safetensors")

    def redirect(document):
        document["files"] = {name: document["files"].popitem()[1]}
        document["tensors"]["x"]["pieces"][0]["file"] = name

    rewrite(tmp_path / "c", redirect)
    with pytest.raises(DamagedCheckpointError, match="not a file in the checkpoint's folder"):
        sr.checkpoint.load(tmp_path / "c")


def test_pieces_must_cover_their_tensor(tmp_path):
    sr.checkpoint.save(tmp_path, {"x": torch.ones(4)})
    rewrite(tmp_path, lambda document: document["tensors"]["x"].update(shape=[8]))
    with pytest.raises(DamagedCheckpointError, match="pieces of x do not cover it"):
        sr.checkpoint.load(tmp_path)


def cyclic():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    "value",
    [
        print,
        make_dataclass("Output", ["x"], bases=(dict,))(1),
        make_dataclass("Handle", [], namespace={"__del__": lambda self: None})(),
        np.array([None]),
        torch.empty(1, device="meta"),
        defaultdict(lambda: 0),
        cyclic(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_stored_is_named_and_nothing_is_written(tmp_path, value):
    with pytest.raises(StateError, match=r"^a\[0\].* which a checkpoint cannot hold"):
        sr.checkpoint.save(tmp_path / "c", {"a": [value]})
    assert not (tmp_path / "c").exists()


def test_a_tilde_means_home_as_it_does_for_a_run(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    sr.checkpoint.save("~/c", {"x": 1})
    assert sr.checkpoint.load("~/c") == sr.checkpoint.load(tmp_path / "c") == {"x": 1}
    with sr.Run("~/run") as run:
        run.log(x=1)
    assert sr.read_metrics("~/run") == [{"step": 0, "x": 1}]
