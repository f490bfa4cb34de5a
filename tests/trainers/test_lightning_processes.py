"""sr.lightning.fit with loader workers, under Lightning's own launcher, and under Slurm."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import steadyrun as sr
from tests.support.bits import bits
from tests.support.processes import run_ranks
from tests.support.slurm import private_slurm
from tests.trainers import interrupted, modules
from tests.trainers.modules import loader, summary, trainer_for
from tests.trainers.resuming import assert_resumes

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def test_the_other_package_with_workers(tmp_path):
    import pytorch_lightning

    class Module(modules.Steps, pytorch_lightning.LightningModule):
        pass

    def job(run):
        trainer = trainer_for(pytorch_lightning, max_epochs=2, val_check_interval=3)
        validation = loader(4, shuffle=False, num_workers=1, persistent_workers=True)
        sr.lightning.fit(run, trainer, Module(), loader(num_workers=2), validation)
        return summary(trainer)

    assert_resumes(job, tmp_path, [4])


def test_a_run_goes_on_under_lightnings_own_launcher_and_under_srun(tmp_path, monkeypatch):
    def launch(*arguments):
        return subprocess.run([sys.executable, interrupted.__file__, *arguments]).returncode

    def assert_stopped_as_in_the_whole_run(step):
        assert [(run["status"], run["step"]) for run in sr.read_runs("run")] == [("stopped", step)]
        states = (sr.checkpoint.load(sr.checkpoint.find(run, step)) for run in ("run", "whole"))
        mine, theirs = (bits([one["model"], one["opt"], one["progress"]]) for one in states)
        assert mine == theirs
        assert sr.read_metrics("run") == sr.read_metrics("whole")[:step]

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    run_ranks(2, interrupted.train, "whole", env={"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": 0})

    assert launch("SIGKILL", "4") == -signal.SIGKILL
    assert sr.checkpoint.find("run").name in ("step-00000002", "step-00000003")
    # Lightning kills the first rank if it sees another end with status 75 before that one has.
    assert launch("SIGTERM", "6") in (75, -signal.SIGKILL)
    assert_stopped_as_in_the_whole_run(6)

    with private_slurm() as slurm:
        script = ROOT / "examples/train.sbatch", interrupted.__file__, "SIGUSR1", 10
        job = slurm.submit("--output=out", *script, cwd=tmp_path)
        slurm.wait_for(job, "RUNNING")
        fields = slurm.wait_for(job, "PENDING")
        assert (fields["JobState"], fields["Restarts"]) == ("PENDING", "1"), Path("out").read_text()
    assert_stopped_as_in_the_whole_run(10)
