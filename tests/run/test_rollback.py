"""A rolled-back run ends as one that passed over the same steps with `continue`."""

import contextlib
import math
import shlex
import sys

import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import steadyrun as sr
from steadyrun.errors import CheckpointError, DivergedError, UsageError
from tests.cli.conftest import cli  # noqa: F401
from tests.run.shapes import Fate
from tests.run.spoilt import script
from tests.run.training import Crash, column, record, saved_steps
from tests.support import processes
from tests.support.bits import contents, flip_bit, outcome


def passed_over(folder, bad, **options):
    script(folder, bad, "pass over", **options)
    return outcome(folder)


def diverge(folder, bad, **options):
    with pytest.raises(DivergedError) as caught:
        script(folder, bad, "unaware", **options)
    return str(caught.value)


@settings(max_examples=12, phases=[Phase.explicit, Phase.generate], derandomize=True, deadline=None)
@given(
    bad=st.sets(st.integers(5, 12), min_size=1, max_size=3),
    nested=st.booleans(),
    loader=st.sampled_from(["shuffled", "own generator", "stream", "own sampler"]),
    save_every=st.integers(1, 4),
    crash=st.integers(1, 30),
)
@example(bad={8}, nested=True, loader="own sampler", save_every=4, crash=0)  # an earlier epoch
@example(bad={7}, nested=True, loader="own generator", save_every=3, crash=0)  # this one's start
@example(bad={7, 8, 9}, nested=True, loader="stream", save_every=1, crash=0)  # all of one
@example(bad={12}, nested=False, loader="workers", save_every=4, crash=0)  # the last step
def test_a_script_heals_itself(tmp_path_factory, bad, nested, loader, save_every, crash):
    root, shape = tmp_path_factory.mktemp("heals"), {"nested": nested, "loader": loader}
    for fate in (Fate(crash), None)[: 1 + bool(crash)]:
        with contextlib.suppress(Crash):
            script(root / "a", bad, fate=fate, save_every=save_every, **shape)
    assert outcome(root / "a") == passed_over(root / "b", bad, **shape)
    assert [one["skipped"] for one in record(root / "a")["rollbacks"]] == [
        [[step, step]] for step in sorted(bad)
    ]


def test_the_best_is_that_of_the_run_that_never_saw_them(tmp_path):
    options = {"nested": True, "best": "min:mean"}
    script(tmp_path / "a", {8}, back=4, **options)
    assert outcome(tmp_path / "a") == passed_over(tmp_path / "b", {5, 6, 7, 8}, **options)
    assert record(tmp_path / "a")["best"] == record(tmp_path / "b")["best"]


def test_a_save_that_found_nan_does_not_fail_a_run_that_goes_back(tmp_path):
    with sr.Run(tmp_path, save_every=2) as run:
        model = torch.nn.Linear(1, 1)
        run.track(model=model)
        for step in run.steps(steps=6):
            if model.weight.isnan():
                run.rollback(steps=2)
            model.weight.data += math.nan if step == 4 else 1
            run.log(step_number=step)
    assert column(tmp_path, "step_number") == [1, 2, 3, 6]


def on_ranks(root):
    for nested in (False, True):
        shape = {"nested": nested, "loader": "long", "save_every": 4}
        script(root / f"{nested}-a", {6, 11}, **shape)
        script(root / f"{nested}-b", {6, 11}, "pass over", **shape)


@pytest.mark.slow
def test_one_rank_rolls_back_all(tmp_path):
    processes.run_ranks(3, on_ranks, tmp_path)
    for nested in (False, True):
        assert outcome(tmp_path / f"{nested}-a") == outcome(tmp_path / f"{nested}-b")


@pytest.mark.parametrize("nested", [False, True])
def test_the_error_names_a_command_that_mends_the_run(tmp_path, cli, nested):  # noqa: F811
    run = tmp_path / "a run"
    lines = diverge(run, {7}, nested=nested).splitlines()
    replay, rollback = (shlex.split(line) for line in lines if line.startswith("  steadyrun "))
    assert replay[:4] == ["steadyrun", "replay", str(run), "--"] and replay[4:] == sys.orig_argv
    assert rollback == ["steadyrun", "rollback", str(run), "--skip", "7"]
    assert cli(*rollback[1:]).status == 0
    assert "already leaves out step 7" in cli(*rollback[1:]).out
    script(run, {7}, "unaware", nested=nested)
    assert outcome(run) == passed_over(tmp_path / "b", {7}, nested=nested)


def test_what_came_later_is_set_aside_and_shown(tmp_path, cli):  # noqa: F811
    run = tmp_path / "a"
    script(run)
    before, rows = contents(run / "checkpoints"), sr.read_metrics(run)
    assert cli("rollback", run, "--skip", "9-10", "--skip", "12").status == 0
    assert saved_steps(run) == [6, 8] and sr.read_metrics(run) == rows[:8]
    assert sr.read_metrics(run / "abandoned/1") == rows[8:]
    assert before.items() <= (contents(run / "checkpoints") | contents(run / "abandoned/1")).items()
    [shown] = cli("show", run, "--json").json["rollbacks"]
    assert (shown["from_step"], shown["to_step"]) == (12, 8) and [shown] == record(run)["rollbacks"]
    assert "9-10,12" in cli("show", run).out
    assert [row["status"] for row in sr.read_runs(tmp_path)] == ["stopped"]

    assert cli("rollback", run, "--to", 7).status == 0
    (run / "run.json").unlink()
    script(run)
    assert outcome(run) == passed_over(tmp_path / "b", {9, 10, 12})


def test_a_damaged_checkpoint_is_passed_for_an_older_one(tmp_path, cli):  # noqa: F811
    diverge(tmp_path, {7})
    flip_bit(min(tmp_path.glob("checkpoints/step-00000006/*.safetensors")))
    assert cli("rollback", tmp_path, "--skip", 7).status == 0
    assert saved_steps(tmp_path) == [2, 4]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--skip", "2"], 1, "no checkpoint before step 2"),
        (["--to", "1"], 1, "no checkpoint before step 2"),
        (["--skip", "13"], 2, "ends at step 12"),
        (["--skip", "7-5"], 2, "not understood"),
        (["--skip", "0"], 2, "not understood"),
        ([], 2, "--skip 26"),
    ],
)
def test_a_refused_command_changes_nothing(diverged, cli, words, status, message):  # noqa: F811
    before = contents(diverged)
    result = cli("rollback", diverged, *words)
    assert (result.status, contents(diverged)) == (status, before) and message in result.err


@pytest.fixture(scope="module")
def diverged(tmp_path_factory):
    diverge(folder := tmp_path_factory.mktemp("diverged"), {7})
    return folder


def test_a_live_run_is_refused(tmp_path, cli):  # noqa: F811
    with sr.Run(tmp_path, save_every=1) as run:
        for step in run.steps(steps=3):
            if step == 3:
                assert "is running" in cli("rollback", tmp_path, "--skip", 2).err
    assert "rollbacks" not in record(tmp_path)


def test_a_script_is_refused_without_an_old_checkpoint_or_a_step(tmp_path):
    with pytest.raises(CheckpointError, match="no checkpoint before step 2"):
        script(tmp_path, {4}, back=3)
    assert saved_steps(tmp_path) == [2] and not (tmp_path / "abandoned").exists()
    with pytest.raises(UsageError, match="step in progress"), sr.Run(tmp_path / ".b") as run:
        run.rollback()


def test_rollbacks_that_make_no_progress_fail_again_and_again(tmp_path):
    for _ in range(2):
        with pytest.raises(DivergedError, match="no progress"):
            script(tmp_path / "a", range(4, 13))
    assert len(record(tmp_path / "a")["rollbacks"]) == 4

    with pytest.raises(DivergedError, match="already"), sr.Run(tmp_path / "b") as run:
        for epoch in run.epochs(2):
            list(run.steps(steps=2))
            run.rollback(steps=2) if epoch else run.request_save()


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.marks = torch.nn.Parameter(torch.zeros(())), []
        self.table = torch.zeros(10**5)


class Endless(torch.utils.data.Sampler):
    def __init__(self):
        self.numbers = iter(range(1000))

    def __len__(self):
        return 2

    def __iter__(self):
        return iter([next(self.numbers), next(self.numbers)])


def awkward(folder, trouble, way):
    with sr.Run(folder, save_every=100 if trouble == "phase" else 2) as run:
        model = Counting()
        run.track(model=model)
        list(run.steps(steps=2))
        sampler = Endless() if trouble == "iterator" else None
        for x in run.steps(DataLoader(range(1000), sampler=sampler), steps=6):
            if run.step == 6 and way == "pass over":
                continue
            if run.step >= 5:  # the checkpoint has neither, since they were still as built
                model.marks.append(run.step)
                model.table += trouble == "large"
            model.weight.data += x.item() + len(model.marks) + model.table[0]
            run.log(weight=model.weight.detach())
            if run.step == 6:
                run.rollback()
                if trouble == "break":
                    break


@pytest.mark.parametrize("trouble", [None, "phase", "large", "iterator", "break"])
def test_only_what_this_process_cannot_undo_is_left_to_the_next(tmp_path, trouble):
    if trouble:
        with pytest.raises(sr.Stopped, match="rollback"):
            awkward(tmp_path / "a", trouble, "heal")
        assert record(tmp_path / "a")["status"] == "stopped"
    awkward(tmp_path / "a", trouble, "heal")
    awkward(tmp_path / "b", trouble, "pass over")
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")
