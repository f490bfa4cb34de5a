"""What `_slurm` assumes about Slurm, checked on a real one with a job that needs no torch."""

import shlex
import sys

import pytest

from tests.support.processes import wait_until

pytestmark = pytest.mark.slow

POSITION = "from steadyrun import dist; print(dist.get_rank(), dist.get_world_size())"
WAITER = """
import os, pathlib, signal
from steadyrun._session import _slurm

signals = {signal.SIGTERM, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
name = os.environ.get("SLURM_ARRAY_TASK_ID", "job")
pathlib.Path(name).write_text(str(_slurm.seconds_left()))
got = signal.sigwait(signals)
if os.environ.get("CANNOT_ASK"):
    _slurm._describe = lambda job: {}
_slurm.requeue_job(got.name)
print("went on")
"""


def submit_waiter(slurm, folder, *options, names=("job",)):
    command = shlex.join([sys.executable, "-c", WAITER])
    job = slurm.submit("--output=out", *options, f"--wrap=exec {command}", cwd=folder)
    wait_until(lambda: all((folder / n).exists() and (folder / n).read_text() for n in names))
    return job


def test_ranks_in_a_batch_job(slurm, tmp_path):
    python = shlex.join([sys.executable, "-c", POSITION])
    script = f"{python} > alone; srun --output=task%t {python}"
    assert (
        slurm.wait_for(slurm.submit("-n2", f"--wrap={script}", cwd=tmp_path))["ExitCode"] == "0:0"
    )
    found = [(tmp_path / name).read_text() for name in ("alone", "task0", "task1")]
    assert found == ["0 1\n", "0 2\n", "1 2\n"]


@pytest.mark.parametrize(("limit", "most"), [("2-0", 2 * 86400 - 300), ("10", 540)])
def test_seconds_left(slurm, tmp_path, limit, most):
    submit_waiter(slurm, tmp_path, f"--time={limit}")
    assert most - 120 < float((tmp_path / "job").read_text()) <= most


def test_only_the_signalled_element_of_an_array_is_requeued(slurm, tmp_path):
    job = submit_waiter(slurm, tmp_path, "--array=0-1", names=["0", "1"])
    assert slurm.show(f"{job}_1")["JobId"] == job  # the element whose id also names the array
    slurm.run("scancel", "--batch", "--signal=USR1", f"{job}_1")
    assert slurm.wait_for(f"{job}_1", "PENDING")["Restarts"] == "1"
    other = slurm.show(f"{job}_0")
    assert (other["JobState"], other["Restarts"]) == ("RUNNING", "0")


def test_a_cancelled_job_is_not_revived_when_its_state_is_unknown(slurm, tmp_path):
    job = submit_waiter(slurm, tmp_path, "--export=ALL,CANNOT_ASK=1")
    slurm.run("scancel", job)
    assert slurm.wait_for(job, "PENDING")["JobState"] == "CANCELLED"
    assert "went on" in (tmp_path / "out").read_text()


def test_a_job_that_reached_its_limit_is_requeued(slurm, tmp_path):
    job = submit_waiter(slurm, tmp_path, "--time=10")
    slurm.run("scontrol", "update", f"job={job}", "EndTime=now+1")  # noticed within 30 s
    fields = slurm.wait_for(job, "PENDING")
    assert (fields["JobState"], fields["Restarts"]) == ("PENDING", "1")


def test_a_job_that_forbids_requeueing_is_told(slurm, tmp_path):
    job = submit_waiter(slurm, tmp_path, "--no-requeue")
    slurm.run("scancel", "--batch", "--signal=USR1", job)
    assert slurm.wait_for(job, "PENDING")["JobState"] == "COMPLETED"
    assert "with --requeue" in (tmp_path / "out").read_text()


def test_an_interactive_job_is_left_alone(slurm):
    code = "from steadyrun._session._slurm import *; requeue_job('SIGTERM'); print(seconds_left())"
    command = shlex.join([sys.executable, "-c", code])
    assert slurm.run("srun", "sh", "-c", f"{command} 2>&1") == "None"
