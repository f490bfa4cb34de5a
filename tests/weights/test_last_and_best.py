"""A run hands over the checkpoint that was asked for, or an error."""

import builtins
import shutil
from pathlib import Path

import pytest
import torch

import steadyrun as sr
from steadyrun._format import AFTER, SCORED, read_manifest
from steadyrun._tensors import History, take_snapshot
from steadyrun.checkpoint import commit
from steadyrun.dist import Team
from steadyrun.errors import DamagedCheckpointError


def filled(model, step):
    for parameter in model.parameters():
        parameter.fill_(step)


@pytest.fixture(scope="module")
def _trained(tmp_path_factory):
    """Its weights are its step. It has checkpoints at 11, 22, 33 (the best) and 44."""
    with sr.Run(tmp_path_factory.mktemp("run"), save_every=11, keep=4, best="min:gap") as run:
        model = torch.nn.Linear(8, 8).requires_grad_(False)
        run.track(model=model)
        for step in run.steps(steps=44):
            filled(model, step)
            if step % 11 == 0:
                run.log(gap=abs(step - 33))
    return run.dir


@pytest.fixture
def last(_trained):
    return shutil.copytree(_trained, Path("logs/version_1")) / "checkpoints/step-00000044"


def flip(folder, pattern):
    for path in folder.glob(pattern):
        content = bytearray(path.read_bytes())
        content[-9] ^= 1
        path.write_bytes(content)


HARMS = {
    "tensor": lambda folder: flip(folder, "*.safetensors"),
    "manifest": lambda folder: flip(folder, "manifest.json"),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "no folder": shutil.rmtree,
    "another's": lambda f: shutil.copytree(f.with_name("step-00000022"), f, dirs_exist_ok=True),
}


@pytest.mark.parametrize("harm", HARMS)
def test_an_older_step_never_passes_for_the_last(_trained, last, harm):
    shutil.copytree(_trained, "logs/version_0")
    HARMS[harm](last)
    calls = [sr.load_weights, lambda run: sr.checkpoint.export(run, "w.safetensors")]
    for call in calls + [sr.checkpoint.find] * (harm != "tensor"):
        for place in ("logs", "logs/version_1", "logs/version_1/checkpoints"):
            with pytest.raises(DamagedCheckpointError, match=r"00044 is damaged.*11, 22, 33\."):
                call(place)
    assert not Path("w.safetensors").exists()
    for at in (33, "best"):
        assert sr.load_weights("logs", at=at)["weight"].eq(33).all()


def test_best_is_as_scored_and_the_rest_as_saved_last(last):
    folder = last.with_name("step-00000033")
    state = {f"{layer}model": {"w": torch.tensor(n)} for n, layer in enumerate(["", SCORED, AFTER])}
    commit(folder, take_snapshot(state), read_manifest(folder).meta, Team(), History())
    assert sr.load_weights("logs", at="best")["w"] == 1
    assert sr.load_weights("logs", at=33)["w"] == sr.load_weights(folder)["w"] == 2


def test_an_older_checkpoint_is_not_asked_which_is_the_best(last):
    shutil.rmtree(last)
    flip(last.with_name("step-00000033"), "manifest.json")
    Path("logs/version_1/run.json").unlink()
    with pytest.raises(DamagedCheckpointError, match=r"00033 is damaged.*11, 22\."):
        sr.load_weights("logs/version_1", at="best")


@pytest.mark.parametrize("moment", ["manifest.json", ".safetensors"])
@pytest.mark.parametrize("at", ["last", "best"])
def test_a_read_survives_pruning(_trained, last, monkeypatch, at, moment):
    """Twice, the run gains a checkpoint and loses the one that is just being opened."""
    run, real = Path("run"), builtins.open
    coming = sorted(last.parent.iterdir())[:3]

    def move_on():
        shutil.rmtree(run, ignore_errors=True)
        folder = coming.pop(0)
        (run / "checkpoints").mkdir(parents=True)
        folder.rename(run / "checkpoints" / folder.name)

    def opening(file, *args, **kwargs):
        if coming and str(file).endswith(moment):
            move_on()
        return real(file, *args, **kwargs)

    move_on()
    monkeypatch.setattr(builtins, "open", opening)
    monkeypatch.setattr(Path, "open", opening)
    weights = sr.load_weights(run, at=at)
    assert not coming and all(tensor.eq(33).all() for tensor in weights.values())
