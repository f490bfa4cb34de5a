import contextlib
import gzip
import json
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import steadyrun as sr
from steadyrun.checkpoint._foreign._open import open_foreign
from steadyrun.errors import CheckpointError, DamagedCheckpointError
from tests.weights.test_formats import each_writer

pytestmark = pytest.mark.filterwarnings(  # both come from dcp.save
    "ignore:torch.distributed is disabled", "ignore:TypedStorage is deprecated"
)
INDEX = Path("hf/model.safetensors.index.json")


@pytest.fixture
def shards(net):
    torch.save(net.state_dict(), "net.pt")
    return sorted(sr.checkpoint.export("net.pt", "hf", shard_bytes=64).glob("*.safetensors"))


@each_writer
def test_a_file_cut_anywhere_is_called_truncated(net, write):
    write(net.state_dict(), "whole.pt")
    content = Path("whole.pt").read_bytes()
    for size in (*range(1, 30), *range(30, len(content), 53), len(content) - 1):
        Path("cut.pt").write_bytes(content[:size])
        with pytest.raises(DamagedCheckpointError, match=r"cut\.pt is truncated"):
            sr.load_weights("cut.pt")


@each_writer
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(place=st.integers(0, 10_000), byte=st.integers(0, 255))
def test_a_wrong_byte_raises_nothing_but_our_error(net, write, place, byte):
    write(net.state_dict(), "c.pt")
    content = bytearray(Path("c.pt").read_bytes())
    content[place % len(content)] = byte
    Path("c.pt").write_bytes(content)
    with contextlib.suppress(CheckpointError):
        assert all(map(torch.is_tensor, sr.load_weights("c.pt").values()))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html><title>Quota exceeded</title>", "HTML"),
        (b"\xef\xbb\xbf<html>Sign in</html>", "HTML"),
        (gzip.compress(b"weights", mtime=0), "Unpack it"),
        (pickle.dumps({"a": 1}), "plain pickle"),
        (b"Entry not found", "Entry not found"),
    ],
)
def test_what_is_no_checkpoint_is_named(content, cause):
    Path("model.pt").write_bytes(content)
    with pytest.raises(CheckpointError, match=rf"model\.pt .*{cause}"):
        sr.load_weights("model.pt")


def test_a_file_without_weights_lists_what_it_has():
    state = {"epoch": 3}
    state["itself"] = state
    torch.save(state, "c.pt")
    with pytest.raises(CheckpointError, match=r"no state dict.*'epoch'"):
        sr.load_weights("c.pt")


def test_a_missing_path():
    with pytest.raises(FileNotFoundError, match=r"nowhere\.pt does not exist"):
        sr.load_weights("nowhere.pt")


def test_a_file_replaced_while_it_is_read_is_noticed(net):
    torch.save(net.state_dict(), "c.pt")
    outline = open_foreign(Path("c.pt"))
    torch.save(net.double().state_dict(), "c.pt")
    with pytest.raises(CheckpointError, match="changed while"):
        outline["head.bias"].read()


def test_a_missing_shard(shards):
    shards[1].unlink()
    with pytest.raises(DamagedCheckpointError, match=f"missing the shard '{shards[1].name}'"):
        sr.load_weights("hf")


def test_a_missing_index(shards):
    INDEX.unlink()
    with pytest.raises(DamagedCheckpointError, match="not their index"):
        sr.load_weights("hf")


def test_a_shard_from_another_save(shards):
    shards[0].write_bytes(shards[1].read_bytes())
    with pytest.raises(DamagedCheckpointError, match=r"lacks 'body\.weight'"):
        sr.load_weights("hf")


@pytest.mark.parametrize("home", ["../net.pt", "a/../../net.pt", "..\\net.pt", "{}/net.pt", "C:/x"])
def test_an_index_that_points_outside_its_folder(shards, tmp_path, home):
    INDEX.write_text(json.dumps({"weight_map": {"head.bias": home.format(tmp_path)}}))
    with pytest.raises(CheckpointError, match="points outside its folder"):
        sr.load_weights("hf")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"weight_map": {', "line 1"),
        ("[]", "weight_map"),
        ('{"weight_map": {"a": 1}}', "weight_map"),
        ('{"weight_map": {"a": "x", "a": "y"}}', "twice"),
    ],
)
def test_a_broken_index(shards, text, cause):
    INDEX.write_text(text)
    with pytest.raises(DamagedCheckpointError, match=cause):
        sr.load_weights("hf")


def test_an_index_with_odd_metadata_or_a_tensor_left_out(shards, net):
    index = json.loads(INDEX.read_text())
    index["metadata"] = {"total_size": float("nan")}
    del index["weight_map"]["body.bias"]
    INDEX.write_text(json.dumps(index))
    assert sr.load_weights("hf").keys() == net.state_dict().keys()


def test_a_dcp_folder_with_parts_missing(net):
    dcp.save({"model": net.state_dict()}, checkpoint_id="dcp")
    index, shard = Path("dcp/.metadata"), Path("dcp/__0_0.distcp")
    metadata = pickle.loads(index.read_bytes())
    metadata.state_dict_metadata["model.head.bias"].size = torch.Size([3])
    index.write_bytes(pickle.dumps(metadata))
    with pytest.raises(DamagedCheckpointError, match=r"do not cover 'model\.head\.bias'"):
        sr.load_weights("dcp")
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(DamagedCheckpointError, match="truncated"):
        sr.load_weights("dcp")
    shard.rename("dcp/__1_0.distcp")
    with pytest.raises(DamagedCheckpointError, match="missing the shard"):
        sr.load_weights("dcp")
    index.unlink()
    with pytest.raises(DamagedCheckpointError, match="not their index"):
        sr.load_weights("dcp")
