"""Under a trainer, a run that heals itself ends as one that was rolled back by the command."""

import contextlib
import logging
import math

import pytest
from lightning.pytorch import callbacks
from transformers import TrainerCallback

import steadyrun as sr
from steadyrun import cli
from steadyrun.errors import DivergedError
from tests.support.bits import outcome
from tests.trainers import language, modules
from tests.trainers.test_transformers import Nudge


def healed(tmp_path, job, bad):
    """`job(run, spoil)` calls `spoil(model)` after each step. Returns the history."""

    def start(folder, heals, save_every):
        def spoil(model):
            if run.step in bad:
                next(model.parameters()).data.fill_(math.nan)
                run.rollback() if heals else None

        with sr.Run(folder, seed=0, save_every=save_every, keep=9) as run:
            seen = job(run, spoil)
        return seen, outcome(folder)

    with pytest.raises(DivergedError):
        start(tmp_path / "a", False, 1)
    with contextlib.suppress(SystemExit):
        cli.main(["rollback", str(tmp_path / "a"), "--skip", ",".join(map(str, bad))])
    assert start(tmp_path / "a", False, 1) == start(tmp_path / "b", True, 3)
    return {row["step"]: row for row in sr.read_metrics(tmp_path / "b")}


@pytest.mark.slow
def test_lightning(tmp_path):
    class Reloaded(modules.Data):
        def train_dataloader(self):
            return modules.loader(shuffle=self.trainer.current_epoch == 1)

    def job(run, spoil):
        hook = callbacks.LambdaCallback(on_train_batch_end=lambda _, module, *__: spoil(module))
        extras = [hook, modules.Teacher(), callbacks.EarlyStopping("val", check_finite=False)]
        options = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}
        trainer = modules.trainer_for(callbacks=extras, **options)
        sr.lightning.fit(run, trainer, modules.Rich(), Reloaded())
        return modules.summary(trainer)

    rows = healed(tmp_path, job, [6, 10, 11, 14])
    assert {step for step in rows if "loss_step" in rows[step]} == {*range(1, 16)} - {6, 10, 11, 14}
    assert [step for step in rows if "val" in rows[step]] == [5, 10, 15]


@pytest.mark.slow
def test_the_trainer(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)

    def job(run, spoil):
        hook = TrainerCallback()
        hook.on_step_end = lambda *_, model, **__: spoil(model)
        options = {"gradient_accumulation_steps": 2, "logging_steps": 1, "eval_strategy": "epoch"}
        trainer = language.trainer_for(callbacks=[Nudge(), hook], num_train_epochs=4, **options)
        return language.summary(trainer, sr.transformers.train(run, trainer))

    rows = healed(tmp_path, job, [5, 6, 7, 12])
    assert [step for step in rows if "loss" in rows[step]] == [1, 2, 3, 4, 8, 9, 10, 11]
    assert [step for step in rows if "eval_loss" in rows[step]] == [3, 6, 9, 12]
    assert "single sample" not in caplog.text
