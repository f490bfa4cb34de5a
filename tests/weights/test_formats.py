"""Each format is written here by the library that people use for it."""

import argparse
import collections
import json
import os
import pickle
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from omegaconf import OmegaConf

import steadyrun as sr
from steadyrun.errors import CheckpointError, DamagedCheckpointError
from tests.weights.models import (
    Net,
    Tied,
    assert_same,
    flip_bit,
    snapshot,
    stepped_adam,
    tiny_llama,
)

pytestmark = pytest.mark.filterwarnings(  # both come from dcp.save
    "ignore:torch.distributed is disabled", "ignore:TypedStorage is deprecated"
)

WRITERS = {
    "zip": torch.save,
    "protocol-5": lambda state, path: torch.save(state, path, pickle_protocol=5),
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
}
each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
each_pickler = pytest.mark.parametrize("write", list(WRITERS.values())[:3], ids=list(WRITERS)[:3])


@each_writer
def test_a_bare_state_dict_loads_whatever_the_file_is_called(net, write):
    write(net.state_dict(), "weights")
    fresh = Net()
    assert_same(sr.load_weights("weights", fresh), net.state_dict())
    assert_same(fresh.state_dict(), net.state_dict())


@each_writer
def test_every_dtype_and_odd_shape(write):
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"
    if write is not WRITERS["legacy"]:
        names += " uint16 float8_e4m3fn"
    state = {name: (torch.rand(2, 3) * 9).to(getattr(torch, name)) for name in names.split()}
    state |= {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 3)}
    write(state, "w.pt")
    assert_same(sr.load_weights("w.pt"), state)


@each_pickler
def test_views_parameters_and_ties(write):
    flat = torch.arange(120.0)
    state = {
        "slice": flat[10:20],
        "column": flat.view(10, 12)[:, 3],
        "transposed": torch.rand(3, 4).T,
        "expanded": torch.rand(3).expand(2, 3),
        "channels_last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "parameter": torch.nn.Parameter(torch.rand(2)),
        **Tied().state_dict(),
    }
    write(state, "w.pt")
    weights = sr.load_weights("w.pt")
    assert_same(weights, state)
    assert weights["out.weight"] is weights["embed.weight"]
    assert weights["column"].untyped_storage().nbytes() == 40


@pytest.mark.parametrize(
    "key", ["model", "state_dict", "model_state_dict", "model_state", "net", "module", "generator"]
)
def test_weights_are_found_beside_the_rest_of_the_training_state(net, key):
    state = {
        "optimizer": stepped_adam(net).state_dict(),
        "loss": torch.tensor(0.5),
        "rng_state": {"cpu": torch.get_rng_state()},
        "criterion": torch.nn.CrossEntropyLoss(torch.ones(2)).state_dict(),
        "normalizer": {"mean": torch.zeros(3)},
        key: net.state_dict(),
    }
    torch.save(state, "c.pt")
    assert_same(sr.load_weights("c.pt"), net.state_dict())


def test_counters_among_the_weights_are_left_out(net):
    torch.save({**net.state_dict(), "epoch": 3, "opt": stepped_adam(net).state_dict()}, "c.pt")
    assert_same(sr.load_weights("c.pt"), net.state_dict())


@each_pickler
def test_a_whole_pickled_module_gives_its_state_dict(net, write):
    net.register_buffer("cache", torch.ones(1), persistent=False)
    write({"model": net}, "c.pt")
    assert_same(sr.load_weights("c.pt"), net.state_dict())


@each_pickler
def test_pickled_hyperparameters_need_none_of_their_modules(net, write, monkeypatch):
    gone = types.ModuleType("gone")
    gone.Settings = type("Settings", (dict,), {"__module__": "gone"})
    monkeypatch.setitem(sys.modules, "gone", gone)
    settings = [
        OmegaConf.create({"lr": 0.1, "sizes": [1, 2], "base": "${lr}"}),
        argparse.Namespace(out=Path("runs"), tags={"a"}, frozen=frozenset("b"), raw=b"\xff"),
        np.float64(0.5),
        np.arange(3),
        np.random.default_rng(0),
        collections.defaultdict(list, a=[1]),
        collections.deque([1]),
        gone.Settings(depth=2),
    ]
    write(gone.Settings(state_dict=net.state_dict(), hyper_parameters=settings), "c.ckpt")
    for name in ("gone", "omegaconf", "omegaconf.dictconfig", "argparse"):
        monkeypatch.setitem(sys.modules, name, None)  # importing it now raises
    assert_same(sr.load_weights("c.ckpt"), net.state_dict())


class MakesMarker:
    def __reduce__(self):
        return os.mkdir, ("marker",)


@each_pickler
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.filterwarnings("ignore:Detected pickle protocol", "ignore:Sparse invariant")
def test_a_pickle_that_would_run_code_does_not(net, write, sparse):
    moments = [torch.eye(2).to_sparse()] if sparse else []  # these make us try torch's own loader
    write({"model": net.state_dict(), "optimizer": moments, "args": MakesMarker()}, "c.pt")
    assert_same(sr.load_weights("c.pt"), net.state_dict())
    assert not Path("marker").exists()
    torch.load("c.pt", weights_only=False)
    assert Path("marker").exists()


def test_dcp_metadata_that_would_run_code_does_not(net):
    dcp.save({"model": net.state_dict()}, checkpoint_id="dcp")
    metadata = pickle.loads(Path("dcp/.metadata").read_bytes())
    metadata.storage_meta = MakesMarker()
    Path("dcp/.metadata").write_bytes(pickle.dumps(metadata))
    assert_same(sr.load_weights("dcp"), net.state_dict())
    assert not Path("marker").exists()


def test_weights_that_are_no_tensors_are_not_dropped_silently(net):
    torch.save({**net.state_dict(), "head.bias": np.ones(2)}, "c.pt")
    with pytest.raises(CheckpointError, match=r"'head\.bias' is a pickled numpy"):
        sr.load_weights("c.pt")
    with pytest.raises(CheckpointError, match=r"'head\.bias' is not a plain tensor"):
        sr.checkpoint.export("c.pt", "w.safetensors")


def test_an_object_among_the_weights_is_named_with_the_way_to_opt_in(net):
    torch.save({**net.state_dict(), "head._extra_state": argparse.Namespace()}, "c.pt")
    with pytest.raises(CheckpointError, match=r"argparse\.Namespace.*weights_only=False"):
        sr.load_weights("c.pt")


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.filterwarnings("ignore:Validating sparse tensor invariants")  # torch 2.14
def test_what_is_rare_goes_through_the_loader_of_torch(net):
    state = {"a.weight": torch.eye(3).to_sparse(), "b.weight": torch.tensor([1j]).conj()}
    torch.save(state, "sparse.pt")
    assert_same(sr.load_weights("sparse.pt"), state)

    torch.save(net.state_dict(), "plain.pt")
    with (
        zipfile.ZipFile("plain.pt") as old,
        zipfile.ZipFile("z.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            if not name.endswith(".format_version"):
                new.writestr(name, old.read(name))
    assert_same(sr.load_weights("z.pt"), net.state_dict())


def test_a_file_without_checksums(net):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(net.state_dict(), "c.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(sr.load_weights("c.pt"), net.state_dict())


@each_writer
def test_tensors_outlive_their_file(write):
    state = {"weight": torch.rand(300, 300)}
    write(state, "w.pt")
    weights = sr.load_weights("w.pt")
    with open("w.pt", "r+b") as file:
        file.write(bytes(os.path.getsize("w.pt")))
    assert_same(weights, state)
    os.truncate("w.pt", 0)
    assert_same(weights, state)


def test_optimizer_state_is_not_read_but_weights_are_verified(net):
    optimizer = stepped_adam(net)
    torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, "c.pt")
    flip_bit(Path("c.pt"), optimizer.state[net.head.weight]["exp_avg"])
    assert_same(sr.load_weights("c.pt"), net.state_dict())
    flip_bit(Path("c.pt"), net.head.weight)
    with pytest.raises(DamagedCheckpointError, match="checksum"):
        sr.load_weights("c.pt")


def test_ties_that_safetensors_dropped_come_back():
    model = Tied()
    safetensors.torch.save_model(model, "w.safetensors")
    assert_same(sr.load_weights("w.safetensors"), model.state_dict())


def test_a_dcp_folder(net):
    dcp.save({"model": net, "optim": stepped_adam(net).state_dict()}, checkpoint_id="a")
    dcp.save(net.state_dict(), checkpoint_id="b")
    assert_same(sr.load_weights("a"), net.state_dict())
    assert_same(sr.load_weights("b"), net.state_dict())


@pytest.mark.parametrize("shard_size", ["1GB", "1KB"])
def test_a_transformers_folder_with_tied_weights(shard_size):
    model, fresh = tiny_llama(), tiny_llama()
    model.save_pretrained("hf", max_shard_size=shard_size)
    sr.load_weights("hf", fresh)
    assert_same(fresh.state_dict(), model.state_dict())


@pytest.mark.parametrize("safe", [True, False])
def test_shards_linked_as_in_the_cache_of_the_hub(net, safe):
    from huggingface_hub import save_torch_state_dict

    for folder in ("blobs", "snapshot"):
        os.mkdir(folder)
    save_torch_state_dict(net.state_dict(), "blobs", max_shard_size=64, safe_serialization=safe)
    for blob in Path("blobs").iterdir():
        Path("snapshot", blob.name).symlink_to(".." / blob)
    assert_same(sr.load_weights("snapshot"), net.state_dict())

    (index,) = Path("blobs").glob("*.index.json")
    index.write_text(json.dumps(json.loads(index.read_text())), encoding="utf-16")
    assert_same(sr.load_weights(index), net.state_dict())


@pytest.mark.parametrize("safe", [True, False])
def test_an_accelerate_folder(net, safe):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    accelerator.prepare(net, stepped_adam(net))
    accelerator.save_state("one", safe_serialization=safe)
    assert_same(sr.load_weights("one"), snapshot(net))

    second = accelerator.prepare(Net())
    accelerator.save_state("two", safe_serialization=safe)
    name = "model_1" if safe else "pytorch_model_1"
    with pytest.raises(CheckpointError, match=f"several models.*'{name}'"):
        sr.load_weights("two")
    assert_same(sr.load_weights("two", name=name), second.state_dict())
