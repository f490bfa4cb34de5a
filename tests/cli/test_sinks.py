"""`Run(log_to=...)`. TensorBoard's files are read back by both of its own readers."""

import os
import signal
import sys

import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import steadyrun as sr
from steadyrun.errors import MissingExtraError
from tests.cli.runs import train
from tests.support import processes


def board(folder):
    path = str(folder / "tensorboard")
    classic = event_accumulator.EventAccumulator(path).Reload()
    served = plugin_event_accumulator.EventAccumulator(path).Reload()
    found = {
        tag: [(e.step, e.value) for e in classic.Scalars(tag)] for tag in classic.Tags()["scalars"]
    }
    for tag, points in found.items():
        assert [event.step for event in served.Tensors(tag)] == [step for step, _ in points]
    return found


def history(folder):
    found = {}
    for row in sr.read_metrics(folder):
        for key in row.keys() - {"step"}:
            found.setdefault(key, []).append((row["step"], pytest.approx(row[key])))
    return found


def attempt(folder, kill=False, final=None):
    def killer(row):
        if kill and row["step"] > 12:  # TensorBoard has what came before this batch of rows
            os.kill(os.getpid(), signal.SIGKILL)

    with sr.Run(folder, save_every=5, log_to=["tensorboard", killer]) as run:
        for step in run.steps(steps=20):
            run.log(loss=1 / step, acc=step / 20)
            if kill and step == 12:
                run._entered.history.flush()  # as the clock would, between two checkpoints
                processes.wait_until(lambda: sr.checkpoint.find(folder))
        run.log(final or {})


def test_no_duplicate_step_after_a_kill(tmp_path):
    assert processes.start(attempt, tmp_path, kill=True).wait() == -signal.SIGKILL
    assert board(tmp_path)["loss"][-1][0] == 12  # past the checkpoint, so it will come again
    attempt(tmp_path)
    assert board(tmp_path) == history(tmp_path)
    assert [step for step, _ in board(tmp_path)["loss"]] == list(range(1, 21))


def test_no_duplicate_step_after_a_failure_before_any_checkpoint(tmp_path):
    train(tmp_path, fail_at=3, log_to="tensorboard")
    train(tmp_path, log_to="tensorboard")
    assert board(tmp_path) == history(tmp_path)


def test_no_abandoned_step_after_a_rollback(tmp_path):
    with sr.Run(tmp_path, save_every=2, log_to="tensorboard") as run:
        for step in run.steps(steps=6):
            run.log(loss=1 / step)
            if step == 4:
                run.rollback(steps=1)
    assert board(tmp_path) == history(tmp_path)
    assert [step for step, _ in board(tmp_path)["loss"]] == [1, 2, 3, 5, 6]


def test_quick_attempts_get_files_whose_names_sort_by_time(tmp_path):
    for _ in range(3):
        with sr.Run(tmp_path, log_to="tensorboard") as run:
            list(run.steps(steps=1))
    assert len({path.name.split(".")[3] for path in (tmp_path / "tensorboard").iterdir()}) == 3


def test_no_duplicate_step_after_rerunning_a_finished_run(tmp_path):
    for final in ({"test": 0.5, "acc": 0.25}, {"test": 0.5}, {"test": 0.75}):
        attempt(tmp_path, final=final)
        assert board(tmp_path) == history(tmp_path)
    assert board(tmp_path)["test"] == [(20, 0.75)]


def test_a_function_gets_its_own_copy_of_each_row(tmp_path):
    rows = []
    train(tmp_path, log_to=[dict.clear, rows.append])
    assert rows == sr.read_metrics(tmp_path) and len(rows) == 10


def test_a_failing_sink_warns_once_and_training_goes_on(tmp_path, capsys):
    def offline(row):
        raise ConnectionError("no route")

    train(tmp_path, fail_at=1)
    (tmp_path / "tensorboard").write_text("a file in the folder's place")
    rows = []
    train(tmp_path, log_to=[offline, "tensorboard", rows.append])
    warnings = capsys.readouterr().err
    assert warnings.count("no route") == warnings.count("sink tensorboard failed") == 1
    assert len(rows) == 10 and sr.read_runs(tmp_path)[0]["status"] == "finished"


def test_wrong_sinks_are_refused_at_once(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="function that takes a row"):
        sr.Run(tmp_path, log_to=["mlflow"])
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(MissingExtraError, match="pip install tensorboard"):
        sr.Run(tmp_path, log_to=["tensorboard"])
