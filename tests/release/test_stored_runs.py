"""The runs that each release cut off can be read, verified and resumed by this one."""

import json
import shutil

import pytest

import steadyrun as sr
from steadyrun import cli
from tests.release.stored_runs import RANKS, STOP, home, launch, train
from tests.run.training import record
from tests.support.bits import flip_bit


@pytest.fixture(params=[1])
def stored(request, tmp_path):
    """Gives a copy of a shape's run, and what each rank would have ended with."""

    def copy(shape="one"):
        source = home(request.param) / shape
        ends = json.loads((source / "uninterrupted.json").read_text())
        return shutil.copytree(source / "run", tmp_path / "run"), ends

    return copy


def status_of(*words):
    with pytest.raises(SystemExit) as caught:
        cli.main(list(map(str, words)))
    return caught.value.code


def test_it_verifies_until_a_bit_flips(stored):
    folder, _ = stored()
    assert status_of("verify", folder) == 0
    flip_bit(next(sr.checkpoint.find(folder).glob("*.safetensors")))
    assert status_of("verify", folder) == 1


def test_it_loads(stored):
    folder, [end] = stored()
    assert sr.read_metrics(folder) == end["metrics"][:STOP]
    [summary] = sr.read_runs(folder.parent)
    assert (summary["status"], summary["step"]) == ("stopped", STOP)
    for at, step in (("best", 2), ("last", STOP)):
        state = sr.checkpoint.load(folder / f"checkpoints/step-{step:08}")
        assert sr.load_weights(folder, at=at)["weight"].equal(state["model"]["weight"])
        assert state["seen"] == end["seen"][: 2 * step]
        assert state["schedule"]["last_epoch"] == step


@pytest.mark.parametrize("shape", RANKS)
def test_it_resumes_to_the_end_that_it_would_have_had(stored, shape):
    folder, ends = stored(shape)
    assert launch(shape, train, folder) == ends
    after = record(folder)
    assert [(one["from_step"], one["to_step"]) for one in after["attempts"]] == [(0, 6), (6, 12)]
    assert (after["status"], after["best"]["step"]) == ("finished", 2)
    assert status_of("verify", folder) == 0


@pytest.mark.parametrize("shape", ["one", "ddp", "stream"])
def test_a_new_run_has_the_bits_that_it_had_in_the_first_release(tmp_path, shape):
    ends = json.loads((home(1) / shape / "uninterrupted.json").read_text())
    assert launch(shape, train, tmp_path) == ends


def test_its_config_is_still_guarded(stored):
    folder, _ = stored()
    with pytest.raises(sr.errors.ChangeError, match=r"optim\.lr"):
        with sr.Run(folder, {"epochs": 3, "optim": {"lr": 1, "momentum": 0.5}}, seed=7):
            pass
