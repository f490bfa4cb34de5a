"""sr.lightning.fit with loader workers, and Lightning's own launcher."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import steadyrun as sr
from tests.trainers import modules
from tests.trainers.modules import loader, summary, trainer_for
from tests.trainers.resuming import assert_resumes

pytestmark = pytest.mark.slow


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


SCRIPT = """
import os, signal, sys
import lightning.pytorch as pl, steadyrun as sr
from tests.trainers import modules

class Stop(pl.Callback):
    def on_validation_batch_end(self, trainer, *_):
        if trainer.global_step == 2 and trainer.global_rank == 0:
            os.kill(os.getpid(), signal.SIGTERM)

pl.seed_everything(1)
trainer = modules.trainer_for(max_epochs=3, devices=2, val_check_interval=2, callbacks=Stop())
sr.lightning.fit(sr.Run("run"), trainer, modules.Plain(), modules.loader(12), modules.loader(4))
"""


def test_under_lightnings_own_launcher_a_signal_to_one_rank_stops_both(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run([sys.executable, "train.py"], env=env, capture_output=True, text=True)
    # Lightning kills the first rank if it sees another end with status 75 before that one has.
    assert done.returncode in (75, -signal.SIGKILL), done.stderr
    assert [(run["status"], run["step"]) for run in sr.read_runs("run")] == [("stopped", 2)]
