import os
import resource
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import steadyrun as sr
from steadyrun.errors import CheckpointError, SaveError
from tests.support.processes import start
from tests.weights.models import Tied, assert_same, stepped_adam, tiny_llama

export = sr.checkpoint.export


@pytest.fixture
def state(net):
    torch.save({"model": net.state_dict(), "optimizer": stepped_adam(net).state_dict()}, "c.pt")
    return net.state_dict()


@pytest.mark.parametrize("dtype", [torch.bfloat16, "bfloat16", "bf16"])
def test_only_floats_are_converted(state, dtype):
    expected = {k: v.bfloat16() if v.is_floating_point() else v for k, v in state.items()}
    assert_same(load_file(export("c.pt", "new/w.safetensors", dtype=dtype)), expected)
    assert os.listdir("new") == ["w.safetensors"]


def test_tied_and_strided_tensors():
    state = {**Tied().state_dict(), "transposed": torch.rand(3, 4).T}
    torch.save(state, "c.pt")
    assert_same(load_file(export("c.pt", "w.safetensors")), state)


@pytest.mark.parametrize("shard_bytes", [1000, 10**9])
def test_transformers_loads_the_folder_and_ties_its_weights(shard_bytes):
    model = tiny_llama()
    torch.save({"model": torch.nn.DataParallel(model).state_dict()}, "c.pt")
    model.config.save_pretrained("hf")
    export("c.pt", "hf", shard_bytes=shard_bytes)
    sr.paths.write_json({"model_type": "of an earlier export"}, "again/config.json")
    export("hf", "again", shard_bytes=shard_bytes)
    assert Path("again/model.safetensors.index.json").exists() == (shard_bytes == 1000)
    loaded = type(model).from_pretrained("again", local_files_only=True)
    assert Path("again/config.json").read_text() == Path("hf/config.json").read_text()
    assert_same(loaded.state_dict(), model.state_dict())
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_a_new_export_leaves_nothing_of_the_old(state):
    Path("out").mkdir()
    Path("out/README.md").touch()
    for shard_bytes, files in [(1, len(state) + 1), (10**6, 1), (150, 3)]:
        export("c.pt", "out", shard_bytes=shard_bytes)
        assert len(os.listdir("out")) == files + 1
        assert_same(sr.load_weights("out"), state)


def test_modes_follow_the_umask(state):
    before = os.umask(0o027)
    try:
        export("c.pt", "out", shard_bytes=100)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in Path("out").iterdir()} == {0o640}


def export_with_no_room(target):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    with pytest.raises(SaveError, match="Cannot write"):
        export("large.pt", target, shard_bytes=100)


@pytest.mark.parametrize("target", ["out", "out/w.safetensors"])
def test_a_failed_write_leaves_the_earlier_export(state, target):
    export("c.pt", target, shard_bytes=100)
    before = sorted(os.listdir("out"))
    torch.save({"small": torch.ones(2), "large": torch.ones(10_000)}, "large.pt")
    assert start(export_with_no_room, target).result is None
    assert sorted(os.listdir("out")) == before
    assert_same(sr.load_weights(target), state)


def test_overflow_is_refused_but_infinity_is_kept():
    torch.save({"mask": torch.tensor([-torch.inf]), "scale": torch.tensor([1e6])}, "c.pt")
    with pytest.raises(CheckpointError, match="scale has values too large"):
        export("c.pt", "w.safetensors", dtype="float16")
    assert os.listdir() == ["c.pt"]
    assert load_file(export("c.pt", "w.safetensors", dtype="bfloat16"))["mask"].isinf()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"target": "w.pt"}, r"\.safetensors file"),
        ({"target": "out"}, "over itself"),
        ({"target": "new", "dtype": "int8"}, "floating-point"),
        ({"target": "new", "dtype": "nn"}, "floating-point"),
        ({"target": "new", "shard_bytes": "5GB"}, "positive integer"),
    ],
)
def test_wrong_arguments(state, arguments, cause):
    export("c.pt", "out")
    with pytest.raises(ValueError, match=cause):
        export("out", **arguments)
    assert sorted(os.listdir()) == ["c.pt", "out"]


@pytest.mark.parametrize("name", ["a.safetensor", "a.PT", "a.pth.tar", "a.h5"])
def test_the_name_of_a_file_never_becomes_a_folder(name, tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "old.pt")
    with pytest.raises(ValueError, match=r"give a \.safetensors file, or a folder"):
        sr.checkpoint.export(tmp_path / "old.pt", tmp_path / name)
    assert not (tmp_path / name).exists()
