"""A tracked value that the script builds differently now: a new setting, or data to restore?"""

import copy

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import steadyrun as sr
from steadyrun.errors import ChangeError
from tests.run.training import record


def job(folder, state, config, *, train=lambda state: None, allow="*", **options):
    """One more step. Returns the state as that step found it."""
    state = copy.deepcopy(state)
    with sr.Run(folder, config, allow_change=allow, **options) as run:
        run.track(state=state)
        run.restore()
        found = copy.deepcopy(state)
        for _ in run.steps(steps=run.step + 1):
            train(state)
    return found


SHAPES = {
    "list": list,
    "tuple": lambda order: {"split": tuple(order)},
    "pairs": lambda order: [[index, 0] for index in order],
    "records": lambda order: [{"index": index} for index in order],
    "by number": lambda order: dict(enumerate(order)),
    "by name": lambda order: {f"file{at}": index for at, index in enumerate(order)},
    "beside an id": lambda order: {"id": str(order), "split": order},
    "long": lambda order: order * 99,
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@given(now=st.permutations(range(4)))
@example(now=[0, 2, 1, 3])
def test_data_stays_whole_though_an_entry_happens_to_repeat_a_change(tmp_path_factory, shape, now):
    folder, then = tmp_path_factory.mktemp("run"), shape([0, 1, 2, 3])
    job(folder, then, {"epochs": 1})
    assert job(folder, shape(now), {"epochs": 2}) == then
    assert list(record(folder)["attempts"][-1]["changes"]) == ["epochs", "run.steps"]


@pytest.mark.parametrize(
    ("setting", "then", "now"),
    [
        ((1, 2), {"val": 1}, {"val": 2}),
        ((False, True), {"val": 0}, {"val": 1}),
        ((1, 2), {"val": [1], "train": [0, 2]}, {"val": [2], "train": [0, 1]}),
        ((10, 20), {"val": 10, "train": [0, 20]}, {"val": 20, "train": [0, 10]}),
        ((0.1, 0.2), {"a": 0.1, "b": 0.3}, {"a": 0.2, "b": 0.1}),
    ],
)
def test_a_draw_is_not_taken_for_a_setting_of_another_name(tmp_path, capsys, setting, then, now):
    job(tmp_path, then, {"setting": setting[0]})
    assert job(tmp_path, now, {"setting": setting[1]}) == then
    assert "the checkpoint's value stays" in capsys.readouterr().err


def test_a_small_number_follows_a_key_that_shares_a_word(tmp_path):
    job(tmp_path, {"patience": 3}, {"stop_patience": 3})
    assert job(tmp_path, {"patience": 5}, {"stop_patience": 5}) == {"patience": 5}


def test_such_an_entry_is_not_refused_once_training_has_moved_it(tmp_path):
    job(tmp_path, {"a": 1, "b": 2}, {"epochs": 1}, train=lambda state: state.update(a=9))
    assert job(tmp_path, {"a": 2, "b": 1}, {"epochs": 2}) == {"a": 9, "b": 2}


def test_nor_is_it_put_into_a_module(tmp_path):
    for epochs, draws in ((1, (1, 5)), (2, (2, 7))):
        with sr.Run(tmp_path, {"epochs": epochs}, allow_change="epochs") as run:
            model = torch.nn.Module()
            for name, value in zip("ab", draws, strict=True):
                model.register_buffer(name, torch.tensor(value))
            run.track(model=model)
            list(run.steps(steps=epochs))
    assert (model.a, model.b) == (1, 5)


def test_a_new_seed_accounts_for_a_seed_and_not_for_a_draw(tmp_path):
    job(tmp_path, {"draw": {"fold": 0}, "mask": [0, 0], "seed": 0}, {}, seed=0)
    found = job(tmp_path, {"draw": {"fold": 1}, "mask": [0, 1], "seed": 1}, {}, seed=1)
    assert found == {"draw": {"fold": 0}, "mask": [0, 0], "seed": 1}


@pytest.mark.parametrize(
    ("build", "then", "now"),
    [
        (lambda value: {"marks": value}, [3, 6], [3, 7]),
        (lambda value: {"marks": value}, [3, 6], [3, 6, 9]),
        (lambda value: {"marks": value}, [3, 6], []),
        (lambda value: {"marks": tuple(value)}, [0.9, 0.99], [0.8, 0.99]),
        (lambda value: value, ["a"], ["b", "c"]),
        (lambda value: {"range": [0, value]}, 4, 50),
        (lambda value: {"weights": 3 * [value]}, 4, 50),
        (lambda value: {"limit": value, "split": list(range(999))}, 4, 50),
    ],
)
def test_a_setting_follows_the_config_in_any_shape(tmp_path, build, then, now):
    job(tmp_path, build(then), {"value": then})
    assert job(tmp_path, build(now), {"value": now}) == build(now)


def test_a_list_that_took_effect_can_be_moved_on_and_then_is_not_reset(tmp_path):
    job(tmp_path, {"todo": [3]}, {"todo": [3]})
    job(tmp_path, {"todo": [3, 4]}, {"todo": [3, 4]}, train=lambda state: state["todo"].pop())
    assert job(tmp_path, {"todo": [3, 4]}, {"todo": [3, 4]}) == {"todo": [3]}
    with pytest.raises(ChangeError, match=r"state\.todo now starts at \[5\].*moved it on to \[3\]"):
        job(tmp_path, {"todo": [5]}, {"todo": [5]})


def test_a_list_that_is_named_is_taken_whole(tmp_path):
    job(tmp_path, {"marks": [3, 6]}, {})
    assert job(tmp_path, {"marks": [4, 7, 9]}, {}, allow="state.marks") == {"marks": [4, 7, 9]}


def test_beside_data_a_setting_is_known_by_its_name_or_else_reported(tmp_path, capsys):
    def state(mode, draw):
        return {"id": draw, "mode": mode, "goal": mode}

    job(tmp_path, state("min", "x7"), {"stop": {"mode": "min"}})
    found = job(tmp_path, state("max", "k2"), {"stop": {"mode": "max"}})
    assert found == {"id": "x7", "mode": "max", "goal": "min"}
    assert "allow_change=['state.goal']" in capsys.readouterr().err


@pytest.mark.parametrize("trained", [torch.ones(2), torch.ones(2).numpy(), [*torch.ones(2)]])
def test_data_that_training_turned_into_arrays_is_restored(tmp_path, trained):
    job(tmp_path, {"mean": [3, 4]}, {}, train=lambda state: state.update(mean=trained))
    assert list(job(tmp_path, {"mean": [5, 6]}, {})["mean"]) == [1, 1]


@pytest.mark.parametrize("wrap", [torch.tensor, np.array])
def test_a_setting_in_a_tensor_or_an_array(tmp_path, capsys, wrap):
    def state(value):
        return {"one": wrap(value), "two": wrap([value, value])}

    job(tmp_path, state(0.5), {"t": 0.5})
    found = job(tmp_path, state(2.0), {"t": 2.0})
    assert (found["one"], found["two"].tolist()) == (2, [0.5, 0.5])
    assert "allow_change=['state.two']" in capsys.readouterr().err
    assert job(tmp_path, state(2.0), {"t": 2.0}, allow="state.two")["two"].tolist() == [2, 2]


def test_a_warnings_advice_still_works_after_more_checkpoints(tmp_path, capsys):
    job(tmp_path, {"patience": 3}, {})
    for _ in range(2):
        assert job(tmp_path, {"patience": 10}, {}) == {"patience": 3}
        assert "allow_change=['state.patience']" in capsys.readouterr().err
    assert job(tmp_path, {"patience": 10}, {}, allow="state.patience") == {"patience": 10}


def decay(state):
    state["eps"] /= 2


@pytest.mark.parametrize(("key", "allow"), [("eps_start", "*"), (None, "state.eps")])
def test_a_decayed_value_is_refused_beside_data_too(tmp_path, key, allow):
    job(tmp_path, {"eps": 1.0, "began": 7.5}, key and {key: 1.0}, train=decay)
    with pytest.raises(ChangeError, match=r"state\.eps now starts at 0\.8.*on to 0\.5"):
        job(tmp_path, {"eps": 0.8, "began": 9.5}, key and {key: 0.8}, allow=allow)


def test_where_that_is_in_doubt_it_is_reported(tmp_path, capsys):
    job(tmp_path, {"eps": 1.0, "began": 7.5}, {"explore": 1.0}, train=decay)
    assert job(tmp_path, {"eps": 0.8, "began": 9.5}, {"explore": 0.8})["eps"] == 0.5
    assert "state.eps now starts at 0.8" in capsys.readouterr().err


def module_job(folder, value, config, *, gain=0, **options):
    with sr.Run(folder, config, **options) as run:
        model = torch.nn.Module()
        model.register_buffer("drawn", torch.randn(3))
        model.register_buffer("value", torch.tensor(value))
        model.constant = torch.nn.Parameter(torch.tensor(value), requires_grad=False)
        run.track(model=model)
        run.restore()
        for _ in run.steps(steps=run.step + 1):
            model.value += gain
    return model


def test_a_modules_constants_follow_the_config_until_training_moves_them(tmp_path):
    module_job(tmp_path, 1.0, {"t": 1.0})
    model = module_job(tmp_path, 2.0, {"t": 2.0}, allow_change="t", gain=5)
    assert (model.constant, model.value) == (2, 7)
    with pytest.raises(ChangeError, match=r"model\.value now starts at 3\.0.*on to 7\.0"):
        module_job(tmp_path, 3.0, {"t": 3.0}, allow_change="t")


@pytest.mark.parametrize("section", ["model", "model.*"])
def test_allowing_the_configs_section_does_not_redraw_a_module_of_that_name(tmp_path, section):
    then = module_job(tmp_path, 1.0, {"model": {"p": 0.1}})
    allowed = [section, "run.seed"]
    now = module_job(tmp_path, 1.0, {"model": {"p": 0.2}}, seed=1, allow_change=allowed)
    assert torch.equal(now.drawn, then.drawn)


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
