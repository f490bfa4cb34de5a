"""`log_to="wandb"`, with the real client in its offline mode."""

import math
import os
import signal
import sys
from contextlib import suppress

import psutil
import pytest
import wandb

import steadyrun as sr
from steadyrun.errors import MissingExtraError
from steadyrun.metrics import _wandb_offline
from tests.cli.runs import Planted, train
from tests.support import processes

SECRET = "hunter2-0123456789abcdef"
ROLLBACKS = "steadyrun/rollbacks"


@pytest.fixture(scope="module", autouse=True)
def _offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        for name, value in variables(tmp_path_factory.mktemp("wandb")).items():
            patch.setenv(name, value)
        yield
        wandb.teardown()


def variables(home):
    places = {f"WANDB_{kind}DIR": str(home) for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
    quiet = {"WANDB_X_DISABLE_STATS": "true", "WANDB_SILENT": "true"}
    return {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **quiet, **places}


def files(folder, run_id=None):
    run_id = run_id or sr.config.load(folder / "run.json", resolve=False)["id"]
    found = sr.paths.Path(os.environ["WANDB_DIR"]).glob(f"wandb/offline-*/run-{run_id}.wandb")
    return sorted(found, key=lambda path: path.stat().st_mtime_ns)


def logged(folder, run_id=None):
    rows = [row for path in files(folder, run_id) for row in _wandb_offline.rows(path)]
    return [{key: value for key, value in row.items() if key[0] != "_"} for row in rows]


def points(rows):
    return sorted(
        (row["step"], k, repr(v + 0.0)) for row in rows for k, v in row.items() if k != "step"
    )


def attempt(folder, fail_at=None, scale=1, spike_at=None, **options):
    with suppress(Planted), sr.Run(folder, save_every=5, keep=9, log_to="wandb", **options) as run:
        for step in run.steps(steps=12):
            if step == fail_at:
                raise Planted
            run.log(loss=math.nan if step == 7 else scale / step)
            run._entered.history.flush()  # as the clock would
            run._entered.checkpoints.wait()
            if step == spike_at:
                run.rollback(steps=1)
        run.log(test=0.5)


def test_one_run_gets_each_value_once_and_a_fork_gets_its_own(tmp_path):
    run, fork = tmp_path / "run", tmp_path / "fork"
    for fail_at in (9, None, None):
        attempt(run, fail_at)
    attempt(fork, fork_from=run / "checkpoints/step-00000005", scale=2)
    for folder in (run, fork):
        assert points(logged(folder)) == points(sr.read_metrics(folder))
    records = [list(_wandb_offline.records(path)) for path in files(run)]
    assert [r.exit.exit_code for each in records for r in each if r.HasField("exit")] == [1, 0, 0]
    axes = {r.metric.name: r.metric.step_metric for r in records[1] if r.HasField("metric")}
    assert axes == {"step": "", "loss": "step", "test": "step"}


def test_steps_that_come_again_with_other_values_are_not_dropped(tmp_path):
    attempt(tmp_path, fail_at=9)
    attempt(tmp_path, scale=2)
    assert [row["loss"] for row in logged(tmp_path) if row["step"] == 6] == [1 / 6, 2 / 6]


def test_what_follows_a_rollback_is_sent_and_marked(tmp_path):
    attempt(tmp_path, spike_at=8)
    rows = logged(tmp_path)
    assert [row["step"] for row in rows] == [*range(1, 9), 6, 7, *range(9, 13), 12]
    assert [row.get(ROLLBACKS, 0) for row in rows] == 8 * [0] + 7 * [1]
    assert len(files(tmp_path)) == 1


def test_what_followed_a_rollback_is_sent_again_if_it_was_lost(tmp_path, cli):
    attempt(tmp_path, fail_at=12)
    assert cli("rollback", tmp_path, "--to", "5").status == 0
    attempt(tmp_path, fail_at=12, scale=2)
    files(tmp_path)[-1].unlink()  # it never arrived
    attempt(tmp_path, scale=2)
    after = [row for row in logged(tmp_path) if row.pop(ROLLBACKS, 0) and row["step"] > 5]
    assert points(after) == points(sr.read_metrics(tmp_path)[5:])


def test_the_scripts_own_run_is_used_and_left_open(tmp_path):
    attempt(tmp_path, fail_at=9)
    with wandb.init() as own:
        attempt(tmp_path, fail_at=12)
        attempt(tmp_path)  # which learns from the summary how far W&B has got, as it does online
        assert wandb.run is own
    assert points(logged(tmp_path, own.id)) == points(sr.read_metrics(tmp_path))


def test_a_failure_to_connect_costs_no_row(tmp_path, monkeypatch, capsys):
    def refuse(**options):
        raise ConnectionError("no route")

    with monkeypatch.context() as patch:
        patch.setattr(wandb, "init", refuse)
        train(tmp_path, fail_at=8, log_to="wandb")
    assert "sink wandb failed: ConnectionError" in capsys.readouterr().err
    train(tmp_path, log_to="wandb")
    assert points(logged(tmp_path)) == points(sr.read_metrics(tmp_path))


def long_job(folder, kill_at=None):
    sys.argv[1:] = [f"api_key={SECRET}"]
    with sr.Run(folder, {"api_key": SECRET, "lr": 0.125}, save_every=100, log_to="wandb") as run:
        for step in run.steps(steps=500):
            run.log(loss=1 / step)
            if step == 1:
                print(SECRET)
            if step == kill_at:  # as Slurm does, with W&B's own process
                run._entered.checkpoints.wait()
                for process in [*psutil.Process().children(recursive=True), psutil.Process()]:
                    process.kill()


@pytest.mark.slow
def test_a_kill_loses_no_row_and_no_secret_is_sent(tmp_path, monkeypatch):
    run, env = tmp_path / "run", variables(tmp_path)
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # or the job would use this process's
    assert processes.start(long_job, run, 401, env=env).wait() == -signal.SIGKILL
    assert len(logged(run)) < 400
    assert processes.start(long_job, run, env=env).wait() == 0
    assert logged(run) == sr.read_metrics(run)
    written = b"".join(p.read_bytes() for p in tmp_path.glob("wandb/**/*") if p.is_file())
    assert b"0.125" in written and SECRET.encode() not in written


def test_its_output_folder_does_not_pass_for_the_package(tmp_path, monkeypatch):
    (tmp_path / "wandb").mkdir()
    monkeypatch.delitem(sys.modules, "wandb")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(MissingExtraError, match="pip install wandb"):
        sr.metrics.checked_sinks("wandb")
