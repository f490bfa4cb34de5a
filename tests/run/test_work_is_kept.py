"""Divergence, `break`, reopening and saves after the loop lose no result and mislabel none."""

import contextlib
import itertools
import math

import pytest
import torch

import steadyrun as sr
from steadyrun._tensors import _staging
from steadyrun.errors import DivergedError, SaveError, UsageError
from tests.run.training import Crash, column, record, saved_steps
from tests.support import processes


@contextlib.contextmanager
def counting(folder, **options):
    """A run, and a weight that the script adds to."""
    with sr.Run(folder, **options) as run:
        model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
        run.track(model=model)
        yield run, model.weight.zero_()


def stored(folder, at="last"):
    return sr.load_weights(folder, at=at)["weight"].item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_one_bad_element_fails_the_run_and_the_healthy_checkpoints_stay(tmp_path, bad, dtype):
    with pytest.raises(DivergedError, match=r"step 6, model/0 holds.*that of step 4"):
        with sr.Run(tmp_path, save_every=2) as run:
            run.track(model=(model := torch.nn.ParameterList([torch.zeros(999, dtype=dtype)])))
            for step in run.steps(steps=50):
                model[0].data[517] += bad if step == 5 else 1
    assert (saved_steps(tmp_path), record(tmp_path)["status"]) == ([2, 4], "failed")


@pytest.mark.parametrize("holder", ["optimizer", "tensor", "batch norm"])
def test_weights_are_watched_wherever_they_are_held(tmp_path, holder):
    weight, norm = torch.zeros(2, requires_grad=True), torch.nn.BatchNorm1d(2)
    objects = {"optimizer": torch.optim.SGD([weight]), "tensor": weight, "batch norm": norm}
    with pytest.raises(DivergedError, match="no checkpoint yet"), sr.Run(tmp_path) as run:
        run.track(it=objects[holder])
        for _ in run.steps(steps=1):
            weight.data[0] = norm.running_var[0] = math.nan


def test_masks_and_infinite_bookkeeping_are_no_divergence(tmp_path):
    for steps in (2, 4):
        with sr.Run(tmp_path) as run:
            model = torch.nn.ParameterList([torch.tensor([0, -math.inf])])
            model.register_buffer("cache", torch.zeros(1))
            run.track(model=model, lowest=(lowest := torch.zeros(1)))
            for _ in run.steps(steps=steps):
                model.cache[0] = lowest[0] = -math.inf
                run.log(loss=math.nan)
    assert record(tmp_path)["status"] == "finished"


def test_a_best_key_that_is_always_nan_is_an_error_after_the_last_save(tmp_path):
    with pytest.raises(ValueError, match="'auc' was NaN each time"):
        with counting(tmp_path, best="max:auc") as (run, _):
            for _ in run.steps(steps=2):
                run.log(auc=math.nan)
    assert saved_steps(tmp_path) == [2]


def test_the_best_by_each_key_stays_and_is_taken_up_again(tmp_path):
    for best, steps in (("min:loss", 4), ("max:acc", 8), ("min:loss", 12)):
        with counting(tmp_path, best=best, save_every=1, keep=1) as (run, weight):
            for step in run.steps(steps=steps):
                weight += 1
                run.log(loss=abs(step - 2), acc=-abs(step - 6))
    assert (saved_steps(tmp_path), stored(tmp_path, "best")) == ([2, 4, 6, 8, 12], 2)


def evaluate_before_the_update(folder, crash_at=None):
    with contextlib.suppress(Crash), counting(folder, best="max:score") as (run, weight):
        for step in run.steps(steps=5):
            if step == crash_at:
                raise Crash
            run.log(score=-abs(weight.item() - 2))
            weight += 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_best_weights_are_the_scored_ones_and_a_resume_has_the_whole_step(tmp_path, ranks):
    for crash_at in (4, None):
        processes.run_ranks(ranks, evaluate_before_the_update, tmp_path, crash_at)
    assert [stored(tmp_path, at) for at in ("best", 3, "last")] == [2, 3, 5]


def test_a_save_after_the_loop_neither_replaces_the_best_nor_compounds(tmp_path):
    for _ in range(2):
        with counting(tmp_path, best="max:score") as (run, weight):
            for step in run.steps(steps=8):
                weight += 1
                run.log(score=step)
            weight /= 2
            run.track(average=torch.nn.Linear(1, 1))
            run.request_save()
        model = sr.load_weights(tmp_path, name="model")["weight"].item()
        assert (weight.item(), model, stored(tmp_path, "best")) == (4, 4, 8)
        assert "bias" in sr.load_weights(tmp_path, name="average")


def leave_at_3(folder, how="break", steps=9, **options):
    with counting(folder, **options) as (run, weight):
        with contextlib.suppress(Crash):
            for step in itertools.islice(run.steps(steps=steps), 3 if how == "islice" else None):
                weight += 1
                run.log(x=step)
                if step == 3 and how == "exception":
                    raise Crash
                if step == 3 and how == "break":
                    break
        weight *= 10
    return run.step, weight.item()


@pytest.mark.parametrize("how", ["break", "exception", "islice"])
def test_leaving_the_loop_finishes_the_run_with_the_state_of_that_moment(tmp_path, capsys, how):
    assert leave_at_3(tmp_path, how) == leave_at_3(tmp_path, how) == (3, 30)
    assert "`break` ended it. To go on, raise epochs= or steps=" in capsys.readouterr().err
    assert (stored(tmp_path), column(tmp_path, "x")) == (3, [1, 2, 3])
    assert record(tmp_path)["status"] == "finished"
    assert leave_at_3(tmp_path, steps=10) == (10, 100)


@pytest.mark.parametrize("error", [Crash, SystemExit])
def test_nothing_is_committed_if_an_exception_leaves_the_block(tmp_path, error):
    with pytest.raises(error), counting(tmp_path, save_every=2) as (run, _):
        for step in run.steps(steps=9):
            if step == 3:
                break
        raise error
    assert saved_steps(tmp_path) == [2] and record(tmp_path)["status"] != "finished"


def test_a_loop_may_be_taken_up_again_after_it_was_left(tmp_path):
    with counting(tmp_path) as (run, _):
        steps = run.steps(steps=5)
        assert [next(steps), *itertools.islice(steps, 2), *steps] == [1, 2, 3, 4, 5]
    assert record(tmp_path)["attempts"][-1]["reason"] is None


def test_what_is_asked_while_a_loop_is_left_counts_when_it_is_taken_up_again(tmp_path):
    with counting(tmp_path) as (run, _):
        steps = run.steps(steps=9)
        for _ in steps:
            run.request_save(keep=True)
            break
        assert list(itertools.islice(steps, 2)) == [2, 3]
        run.finish()
        assert list(steps) == []
    assert saved_steps(tmp_path) == [1, 3]


def test_the_step_of_a_break_can_be_the_best_and_be_loaded_at_once(tmp_path):
    with counting(tmp_path, best="max:score") as (run, weight):
        for step in run.steps(steps=9):
            weight += 1
            run.log(score=step)
            if step == 3:
                break
        assert stored(tmp_path, "best") == 3


def test_without_room_for_a_copy_a_break_is_kept_or_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(_staging, "available_memory", lambda: 0)
    with pytest.raises(SaveError, match=r"no room.*run\.finish"):
        leave_at_3(tmp_path)
    with counting(tmp_path) as (run, weight):
        for _ in run.steps(steps=9):
            weight += 1
            break
    assert stored(tmp_path) == 1


def break_on_ranks(folder):
    assert leave_at_3(folder / "all") == (3, 30)
    with counting(folder / "read") as (run, _):
        for _ in run.steps(steps=9):
            break
        with pytest.raises(UsageError, match="after the block"):
            stored(run.dir)
    with counting(folder / "destroyed") as (run, weight):
        for _ in run.steps(steps=9):
            weight += 1
            break
        torch.distributed.destroy_process_group()


def break_on_rank_1(folder):
    try:
        with counting(folder) as (run, _):
            for step in run.steps(steps=9):
                if step == 3 and sr.dist.get_rank() == 1:
                    break
    except UsageError as error:
        return "Only some ranks left" in str(error)


def test_break_on_several_ranks(tmp_path):
    processes.run_ranks(2, break_on_ranks, tmp_path)
    assert [stored(tmp_path / name) for name in ("all", "destroyed")] == [3, 1]
    assert processes.run_ranks(2, break_on_rank_1, tmp_path / "one") == [True, True]


def test_keys_that_are_logged_after_the_loop_are_appended_to_the_row(tmp_path, monkeypatch):
    with counting(tmp_path) as (run, _):
        list(run.steps(steps=1))
        run.log(a=1)
        monkeypatch.setattr("steadyrun.metrics._journal.Journal._write", pytest.fail)
        run.log(b=math.inf, c=3)
        assert sr.read_metrics(tmp_path) == [{"step": 1, "a": 1, "b": math.inf, "c": 3}]
