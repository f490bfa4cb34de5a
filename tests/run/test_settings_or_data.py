"""A tracked value that the script builds differently now: a new setting, or state to restore?"""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch

import steadyrun as sr
from steadyrun._tensors import _fingerprint
from steadyrun.errors import ChangeError
from tests.run.training import record


class Holder:
    def __init__(self, values):
        self.values = values

    def state_dict(self):
        return self.values

    def load_state_dict(self, values):
        self.values = values


def job(folder, state, config=None, *, train=lambda state: None, allow="*", held=False):
    """One more step. Returns the state as that step found it."""
    holder = Holder(copy.deepcopy(state))
    with sr.Run(folder, config, allow_change=allow) as run:
        run.track(state=holder if held else holder.values)
        run.restore()
        found = copy.deepcopy(holder.values)
        for _ in run.steps(steps=run.step + 1):
            train(holder.values)
    return found


MANY = {f"class{i}": 0.0 for i in range(300)}
EDITS = {
    "number": ({"value": 3}, {"value": 5}),
    "text": ({"value": "min"}, {"value": "max"}),
    "none": ({"value": None}, {"value": 0.5}),
    "path": ({"value": Path("a")}, {"value": Path("b")}),
    "set": ({"value": {"a", "b"}}, {"value": {"a", "c"}}),
    "list": ({"value": [3, 6]}, {"value": [3, 6, 9]}),
    "pairs": ({"value": [(1, 2)]}, {"value": [(1, 3)]}),
    "end of a long list": ({"value": [0] * 999}, {"value": [0] * 998 + [1]}),
    "among many": (MANY | {"value": 3}, MANY | {"value": 5}),
    "added": ({"other": 1}, {"other": 1, "value": 5}),
    "removed": ({"other": 1, "value": 5}, {"other": 1}),
}


@pytest.mark.parametrize(("then", "now"), EDITS.values(), ids=EDITS)
def test_a_container_comes_back_as_stored_until_it_is_named(tmp_path, capsys, then, now):
    job(tmp_path, then, {"value": 3})
    assert job(tmp_path, now, {"value": 5}) == then
    assert "allow_change=['state.value']" in capsys.readouterr().err
    assert job(tmp_path, now, {"value": 5}, allow="state.value") == now
    assert "state.value" in record(tmp_path)["attempts"][-1]["changes"]


@pytest.mark.parametrize(("then", "now"), EDITS.values(), ids=EDITS)
def test_an_objects_setting_is_refused_until_allowed(tmp_path, then, now):
    job(tmp_path, then, {"wait": 3}, held=True)
    with pytest.raises(ChangeError, match=r"(?s)state\.value: .*in a tracked dict"):
        job(tmp_path, now, {"wait": 5}, allow="wait", held=True)
    assert job(tmp_path, now, {"wait": 5}, allow=["wait", "state.*"], held=True) == now
    assert job(tmp_path, now, {"wait": 5}, allow=(), held=True) == now


def test_a_config_key_covers_the_setting_of_its_name_and_no_other(tmp_path):
    job(tmp_path, {"patience": 3, "mode": "min"}, {"stop": {"patience": 3}}, held=True)
    config, options = {"stop": {"patience": 5}}, {"allow": "stop", "held": True}
    with pytest.raises(ChangeError, match=r":\n  state\.mode: 'min' -> 'max'\nPut"):
        job(tmp_path, {"patience": 5, "mode": "max"}, config, **options)
    assert job(tmp_path, {"patience": 5, "mode": "min"}, config, **options)["patience"] == 5


def decay(state):
    state["eps"] /= 2


@pytest.mark.parametrize("held", [False, True])
def test_only_its_full_name_starts_anew_what_training_has_moved(tmp_path, held):
    job(tmp_path, {"eps": 1.0, "floor": 0.1}, train=decay, held=held)
    now = {"eps": 0.8, "floor": 0.2}
    if held:
        with pytest.raises(ChangeError, match=r"state\.eps now starts at 0\.8.*on to 0\.5"):
            job(tmp_path, now, allow="state", held=True)
    else:
        assert job(tmp_path, now, allow="state") == {"eps": 0.5, "floor": 0.2}
    assert job(tmp_path, now, allow=["state", "state.eps"], train=decay, held=held) == now
    assert job(tmp_path, now, allow="state.eps", held=held)["eps"] == 0.4


def test_an_emas_decay_follows_the_config(tmp_path):
    for steps, decay in ((1, 0.9), (2, 0.5)):
        with sr.Run(tmp_path, {"beta": decay}, allow_change="beta") as run:
            run.track(ema=(ema := sr.optim.EMA(torch.nn.Linear(1, 1), decay)))
            list(run.steps(steps=steps))
    assert ema.decay == 0.5


@pytest.mark.parametrize("trained", [torch.ones(2), torch.ones(2).numpy(), [*torch.ones(2)]])
def test_data_that_training_turned_into_arrays_is_restored(tmp_path, trained):
    job(tmp_path, {"mean": [3, 4]}, train=lambda state: state.update(mean=trained))
    assert list(job(tmp_path, {"mean": [5, 6]}, allow="state")["mean"]) == [1, 1]


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("wrap", [torch.tensor, np.array])
def test_a_tensor_is_state_wherever_it_is(tmp_path, capsys, wrap, held):
    def last_value(value, **options):
        return job(tmp_path, {"t": wrap([0.0] * 999 + [value])}, held=held, **options)["t"][-1]

    last_value(0.5)
    assert last_value(2.0) == 0.5
    assert "allow_change=['state.t']" in capsys.readouterr().err
    assert last_value(2.0, allow="state.t") == 2


def module_job(folder, value, config=None, **options):
    with sr.Run(folder, config, **options) as run:
        model = torch.nn.Module()
        model.register_buffer("buffer", torch.tensor(value))
        model.frozen = torch.nn.Parameter(torch.full((300,), value), requires_grad=False)
        model.trained = torch.nn.Parameter(torch.tensor(value))
        run.track(model=model)
        run.restore()
        for _ in run.steps(steps=run.step + 1):
            model.trained.data += 10
    return [float(t.detach().max()) for t in (model.buffer, model.frozen, model.trained)]


def test_a_modules_tensors_are_listed_and_stay_until_named(tmp_path, capsys):
    module_job(tmp_path, 1.0)
    assert module_job(tmp_path, 2.0, allow_change="*") == [1, 1, 21]
    said = capsys.readouterr().err
    assert all(f"model.{name}: " in said for name in ("buffer", "frozen", "trained"))
    assert module_job(tmp_path, 2.0, allow_change="model.frozen") == [1, 2, 31]
    assert module_job(tmp_path, 2.0, allow_change="model.*") == [2, 2, 41]


@pytest.mark.parametrize("section", ["model", "model.*"])
def test_allowing_the_configs_section_does_not_name_a_module(tmp_path, section):
    module_job(tmp_path, 1.0, {"model": {"p": 0.1}})
    assert module_job(tmp_path, 2.0, {"model": {"p": 0.2}}, allow_change=section) == [1, 1, 21]


def test_entries_added_between_track_and_the_loop_are_restored_in_place(tmp_path):
    for steps in (2, 4):
        with sr.Run(tmp_path) as run:
            run.track(state=(state := {}))
            losses, total = state.setdefault("losses", []), state.setdefault("sum", torch.zeros(()))
            for step in run.steps(steps=steps):
                losses.append(step)
                total += step
    assert state == {"losses": [1, 2, 3, 4], "sum": 10}


@pytest.mark.parametrize("wrap", [lambda x: torch.tensor(x * 1j), lambda x: np.array(x, "m8[D]")])
def test_a_change_to_a_scalar_that_json_lacks_is_recorded(tmp_path, wrap):
    job(tmp_path, {"z": wrap(1)}, {})
    assert job(tmp_path, {"z": wrap(2)}, {}, allow="state.z") == {"z": wrap(2)}
    assert "state.z" in record(tmp_path)["attempts"][-1]["changes"]


def test_an_expanded_tensor_is_restored_in_place(tmp_path):
    for steps in (1, 2):
        with sr.Run(tmp_path) as run:
            model, row = torch.nn.Module(), torch.zeros(2)
            model.register_buffer("mask", torch.ones(1).expand(2, 3))
            run.track(model=model, rows=row.expand(3, 2))
            for _ in run.steps(steps=steps):
                row += torch.tensor([1, 2])
    assert row.tolist() == [2, 4]


def test_a_large_trained_weight_is_read_whole_only_where_it_could_take_effect(
    tmp_path, capsys, monkeypatch
):
    def start(edit, **options):
        model = torch.nn.Embedding.from_pretrained(torch.zeros(512, 512), freeze=False)
        model.weight.data[edit] = 1
        with sr.Run(tmp_path, **options) as run:
            run.track(model=model)
            for _ in run.steps(steps=2):
                pass
        return model.weight.sum().item(), "model.weight: " in capsys.readouterr().err

    read, hash_bytes, nothing = [], _fingerprint._bytes, slice(0)
    monkeypatch.setattr(_fingerprint, "_bytes", lambda t: read.append(t.numel()) or hash_bytes(t))
    assert start(nothing) == (0, False)
    assert max(read) == 512 * 512
    read.clear()
    assert start(nothing) == (0, False)
    assert max(read) < 600
    assert start(300) == (0, True)  # one row is enough to be listed
    assert start((300, 7), allow_change="model.weight")[0] == 1
