"""A run of two tasks on a real Slurm, submitted with the shipped sbatch script."""

import os
import shlex
import sys
from pathlib import Path

import pytest
from torch.distributed.run import get_args_parser

from tests.cluster import job
from tests.support.processes import free_port, wait_until
from tests.support.require import require

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "examples" / "train.sbatch"
TORCHRUN = (
    "srun torchrun --nproc-per-node=2 --local-addr=127.0.0.1 "
    "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{port} --rdzv-id=$SLURM_JOB_ID "
    "{flags} {script} slow"
)
SIGNALS_TO_HANDLE = "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2"


@pytest.fixture(autouse=True)
def _python_is_this_one(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.fixture
def submit(slurm, tmp_path):
    """Submit a job, and return its id once it is training."""

    def submit(*options, script=(SCRIPT, job.__file__, "slow")):
        number = slurm.submit("--output=out", *options, *script, cwd=tmp_path)
        wait_until(lambda: job.is_training(tmp_path), explain=(tmp_path / "out").read_text)
        return number

    return submit


@pytest.fixture
def finish(slurm, tmp_path, uninterrupted):
    """Check that a job is requeued once, loses no step, and ends with the same bits."""

    def finish(number):
        output = (tmp_path / "out").read_text
        assert slurm.wait_for(number, "PENDING")["JobState"] == "PENDING", output()
        slurm.run("scontrol", "update", f"job={number}", "TimeLimit=60")
        slurm.release(number)
        fields = slurm.wait_for(number)
        assert (fields["JobState"], fields["Restarts"]) == ("COMPLETED", "1"), output()
        assert job.first_steps(tmp_path) == [1, job.last_slow_step(tmp_path) + 1], output()
        assert job.outcome(tmp_path) == uninterrupted
        return output()

    return finish


@pytest.mark.parametrize(("partition", "our_requeues"), [("main", 0), ("graceful", 1)])
def test_preemption(slurm, submit, finish, partition, our_requeues):
    number = submit(f"--partition={partition}")
    slurm.preempt()
    assert finish(number).count("Requeueing") == our_requeues


def test_preemption_before_the_run_has_started(slurm, tmp_path):
    code = "import time; open('started', 'x'); time.sleep(100)"  # fails the second time
    number = slurm.submit("-p", "graceful", "--ntasks-per-node=1", SCRIPT, "-c", code, cwd=tmp_path)
    wait_until((tmp_path / "started").exists)
    slurm.preempt()
    assert slurm.wait_for(number, "PENDING")["JobState"] == "PENDING"
    slurm.release(number)
    fields = slurm.wait_for(number)
    assert (fields["JobState"], fields["Restarts"]) == ("FAILED", "1")


def test_the_warning_signal(slurm, submit, finish):
    number = submit()
    slurm.run("scontrol", "update", f"job={number}", "TimeLimit=5")  # Slurm warns within 30 s
    assert finish(number).count(f"Requeueing Slurm job {number} (SIGUSR1)") == 1


def test_the_time_limit_needs_no_signal(submit, finish):
    number = submit("--time=1", "--signal=CONT@0")  # replaces the script's warning
    assert finish(number).count(f"Requeueing Slurm job {number} (time limit)") == 1


@pytest.mark.parametrize(("name", "flags"), [("TERM", ""), ("USR1", SIGNALS_TO_HANDLE)])
def test_torchrun_under_srun(slurm, submit, finish, name, flags):
    require(flags.partition("=")[0] in get_args_parser().format_help(), "torchrun is too old")
    command = TORCHRUN.format(port=free_port(), flags=flags, script=shlex.quote(job.__file__))
    number = submit("-c2", "--open-mode=append", script=[f"--wrap=trap : TERM; {command}"])
    slurm.run("scancel", f"--signal={name}", number)
    assert finish(number).count("Requeueing") == 1


def test_scancel_saves_and_stays_cancelled(slurm, submit, tmp_path):
    number = submit()
    slurm.run("scancel", number)
    fields = slurm.wait_for(number, "PENDING")
    assert (fields["JobState"], fields["Restarts"]) == ("CANCELLED", "0")
    assert job.saved_step(tmp_path) == job.last_slow_step(tmp_path)


def test_a_rank_that_raises_fails_the_job(slurm, tmp_path):
    number = slurm.submit("--output=out", SCRIPT, job.__file__, "raise", cwd=tmp_path)
    fields = slurm.wait_for(number)
    assert (fields["JobState"], fields["Restarts"]) == ("FAILED", "0")
    assert "rank 1 has a bad batch" in (tmp_path / "out").read_text()
