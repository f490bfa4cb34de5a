"""A run that the first release stopped can be read, verified and resumed by this one."""

import json
import shutil

import pytest

import steadyrun as sr
from steadyrun import cli
from tests.release.stored_run import HOME, STOP, train
from tests.run.training import record
from tests.support.bits import flip_bit

UNINTERRUPTED = json.loads((HOME / "uninterrupted.json").read_text())


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(HOME / "run", tmp_path / "run")


def status_of(*words):
    with pytest.raises(SystemExit) as caught:
        cli.main(list(map(str, words)))
    return caught.value.code


def test_it_verifies_until_a_bit_flips(folder):
    assert status_of("verify", folder) == 0
    flip_bit(next(sr.checkpoint.find(folder).glob("*.safetensors")))
    assert status_of("verify", folder) == 1


def test_it_loads(folder):
    rows = UNINTERRUPTED["metrics"]
    assert sr.read_metrics(folder) == rows[:STOP]
    [summary] = sr.read_runs(folder.parent)
    assert (summary["status"], summary["step"]) == ("stopped", STOP)
    for at, step in (("best", 2), ("last", STOP)):
        assert sr.load_weights(folder, at=at)["weight"].sum() == rows[step - 1]["weight"]
    state = sr.checkpoint.load(sr.checkpoint.find(folder))
    assert state["seen"] == UNINTERRUPTED["seen"][: 2 * STOP]
    assert state["schedule"]["last_epoch"] == STOP


def test_it_resumes_to_the_end_that_it_would_have_had(folder):
    assert train(folder) == UNINTERRUPTED
    after = record(folder)
    assert [(one["from_step"], one["to_step"]) for one in after["attempts"]] == [(0, 6), (6, 12)]
    assert (after["status"], after["best"]["step"]) == ("finished", 2)
    assert status_of("verify", folder) == 0


def test_its_config_is_still_guarded(folder):
    with pytest.raises(sr.errors.ChangeError, match=r"optim\.lr"):
        with sr.Run(folder, {"epochs": 3, "optim": {"lr": 1, "momentum": 0.5}}, seed=7):
            pass
