import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import steadyrun as sr
from steadyrun.errors import CheckpointError, DamagedCheckpointError
from tests.support.processes import run_ranks, start
from tests.weights.models import Net, Tied, assert_same, flip_bit, snapshot, stepped_adam


def damage(folder, tensor):
    data = tensor.numpy().tobytes()
    flip_bit(next(p for p in Path(folder).glob("*.safetensors") if data in p.read_bytes()), tensor)


def test_a_saved_dict_is_searched_like_any_other(net):
    state = {"model": nn.DataParallel(net).state_dict(), "opt": stepped_adam(net).state_dict()}
    sr.checkpoint.save("c", state)
    damage("c", state["opt"]["state"][0]["exp_avg"])  # it is not read
    assert_same(sr.load_weights("c", Net()), net.state_dict())
    assert_same(load_file(sr.checkpoint.export("c", "w.safetensors")), net.state_dict())
    with pytest.raises(ValueError, match="inside a checkpoint"):
        sr.checkpoint.export("c", "c/w.safetensors")


def test_another_tools_manifest_does_not_make_a_folder_ours(net):
    sr.paths.write_json({"files": ["last.pt"]}, "theirs/manifest.json")
    torch.save(net.state_dict(), "theirs/last.pt")
    assert sr.checkpoint.find("theirs") == Path("theirs/last.pt")
    assert_same(sr.load_weights("theirs"), net.state_dict())
    sr.checkpoint.export("theirs/last.pt", "theirs")
    Path("theirs/last.pt").unlink()
    assert_same(sr.load_weights("theirs", Net()), net.state_dict())


def test_tied_weights_stay_tied():
    sr.checkpoint.save("c", Tied().state_dict())
    weights = sr.load_weights("c")
    assert weights["embed.weight"] is weights["out.weight"]


def test_debris_does_not_pass_for_a_checkpoint(net):
    sr.checkpoint.save("half-copied", net.state_dict())
    Path("half-copied/manifest.json").unlink()
    with pytest.raises(DamagedCheckpointError, match="did not finish"):
        sr.load_weights("half-copied")


def train():
    """The live and the averaged weights after each step of a run whose best step is 2."""
    history = {}
    with sr.Run("run", save_every=1, keep=2, best="min:distance") as run:
        model = nn.ModuleDict({"module": Net()})  # a real child with that name
        opt, ema = torch.optim.Adam(model.parameters(), 0.1), sr.optim.EMA(model, decay=0.5)
        run.track(net=nn.DataParallel(model), opt=opt, smooth=ema)
        for step in run.steps(steps=5):
            model["module"](torch.randn(8, 3)).square().sum().backward()
            opt.step()
            ema.update()
            run.log(distance=abs(step - 2))
            with ema.applied():
                history[step, "ema"] = snapshot(model)
            history[step] = snapshot(model)
    return history


def test_a_run():
    history = start(train).result
    for at, step in [("last", 5), ("best", 2), (4, 4), ("0004", 4), ("step-*2", 2)]:
        assert sr.checkpoint.find("run", at) == Path(f"run/checkpoints/step-{step:08d}")
        assert_same(sr.load_weights("run", at=at), history[step])
    assert_same(sr.load_weights("run/checkpoints", name="ema"), history[5, "ema"])
    sr.checkpoint.export("run", "w.safetensors", at="best", name="smooth")
    assert_same(load_file("w.safetensors"), history[2, "ema"])

    shutil.copytree(sr.checkpoint.find("run", 4), "copied")
    assert_same(sr.load_weights("copied", nn.ModuleDict({"module": Net()})), history[4])
    with pytest.raises(FileNotFoundError, match="2, 4, 5"):
        sr.load_weights("run", at=3)
    with pytest.raises(CheckpointError, match=r"no weights called 'opt'.*'net', 'smooth'"):
        sr.load_weights("run", name="opt")


def train_two():
    with sr.Run("run") as run:
        tuned = Net()
        tuned.body.requires_grad_(False)
        run.track(tuned=sr.trainable(tuned), critic=Net())
        for _ in run.steps(steps=1):
            pass
    return snapshot(tuned)


def test_two_models_one_of_them_partly_frozen(net):
    tuned = start(train_two).result
    with pytest.raises(CheckpointError, match=r"several models.*'tuned', 'critic'"):
        sr.load_weights("run")
    expected = snapshot(net) | {k: v for k, v in tuned.items() if not k.startswith("body.")}
    sr.load_weights("run", net, name="tuned")
    assert_same(net.state_dict(), expected)


def train_sharded():
    from torch.distributed.fsdp import fully_shard

    with sr.Run("run") as run:
        model = Tied()
        expected = snapshot(model)
        run.track(model=fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,))))
        for _ in run.steps(steps=1):
            pass
    return expected


def test_a_run_sharded_over_two_ranks_loads_in_one_process():
    expected, _ = run_ranks(2, train_sharded)
    assert_same(sr.load_weights("run", Tied()), expected)
