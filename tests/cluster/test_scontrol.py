"""The decisions about time limits and requeueing, against a scripted scontrol."""

import time

import pytest

from steadyrun._session import _slurm
from steadyrun._session._slurm import requeue_job

RUNNING = {
    "JobState": "RUNNING",
    "Reason": "None",
    "Requeue": 1,
    "BatchFlag": 1,
    "RunTime": "00:00:10",
    "TimeLimit": "01:00:00",
}


@pytest.fixture
def scontrol(tmp_path, monkeypatch):
    """Install the only scontrol on the path. The result reads the requeue calls it got."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    calls = tmp_path / "calls"
    calls.touch()

    def install(on_show=":", on_requeue=":", **changes):
        fields = " ".join(f"{key}={value}" for key, value in (RUNNING | changes).items())
        text = f"JobId=7 JobName=my Requeue=0 job\n {fields}\n Comment=BatchFlag=0 BatchFlag=0"
        (tmp_path / "scontrol").write_text(
            f"#!/bin/sh\nif [ $1 = show ]; then {on_show}; echo '{text}'\n"
            f"else echo \"$@\" >> '{calls}'; {on_requeue}; fi\n"
        )
        (tmp_path / "scontrol").chmod(0o755)
        return lambda: calls.read_text().splitlines()

    return install


@pytest.mark.parametrize(
    ("limit", "used", "left"),
    [
        ("01:00:00", "00:00:10", 3290),
        ("7-00:00:00", "1-02:03:04", 604800 - 93784 - 300),
        ("00:01:00", "00:00:04", 50),
        ("01:00:00", "00:59:00", 0),
        ("UNLIMITED", "00:00:10", None),
    ],
)
def test_seconds_left(scontrol, limit, used, left):
    scontrol(TimeLimit=limit, RunTime=used)
    assert _slurm.seconds_left() == left


def test_without_scontrol_the_variables_give_the_limit(scontrol, monkeypatch):
    assert _slurm.seconds_left() is None
    monkeypatch.setattr(time, "time", lambda: 1100)
    monkeypatch.setenv("SLURM_JOB_START_TIME", "1000")
    monkeypatch.setenv("SLURM_JOB_END_TIME", "5000")
    assert _slurm.seconds_left() == 3600


def test_a_controller_that_hangs_is_given_up(scontrol, monkeypatch):
    scontrol(on_show="exec /bin/sleep 1000")
    monkeypatch.setattr(_slurm, "_PATIENCE", 0.05)
    assert _slurm.seconds_left() is None


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        pytest.param({}, ["requeue Incomplete 7"], id="running"),
        pytest.param({"JobState": "COMPLETING"}, [], id="cancelled, or requeued by Slurm"),
        pytest.param({"JobState": "COMPLETING", "Reason": "TimeLimit"}, ["requeue 7"], id="late"),
        pytest.param({"BatchFlag": 0}, [], id="interactive"),
        pytest.param({"Requeue": 0}, [], id="--no-requeue"),
        pytest.param({"on_show": "exit 1"}, ["requeue Incomplete 7"], id="state unknown"),
        pytest.param(
            {"JobState": "COMPLETING", "on_show": '[ -e "$0.hit" ] || { : > "$0.hit"; kill $$; }'},
            [],
            id="scontrol got the job's SIGTERM",
        ),
    ],
)
def test_requeue(scontrol, job, expected):
    calls = scontrol(**job)
    requeue_job("SIGTERM")
    assert calls() == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_JOB_ID": ""}, []),
        ({"STEADYRUN_NO_REQUEUE": "1"}, []),
        ({"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}, ["requeue Incomplete 7_2"]),
        ({"SLURM_ARRAY_JOB_ID": "5", "SLURM_ARRAY_TASK_ID": "2"}, ["requeue Incomplete 7"]),
    ],
)
def test_which_job_is_requeued(scontrol, monkeypatch, variables, expected):
    calls = scontrol()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    requeue_job("SIGUSR1")
    assert calls() == expected


def test_a_failed_requeue_is_reported(scontrol, caplog):
    requeue_job("SIGUSR1")
    assert "Could not requeue job 7: `scontrol requeue Incomplete 7` could not be" in caplog.text
    scontrol(on_requeue="echo Access denied >&2; exit 1")
    requeue_job("SIGUSR1")
    assert "Could not requeue job 7: scontrol said 'Access denied'" in caplog.text
