"""sr.transformers.train ends with the same bits from every step."""

import shutil
import signal

import pytest
import torch
from transformers import EarlyStoppingCallback, TrainerCallback

import steadyrun as sr
from steadyrun.errors import ChangeError, CheckpointError, UsageError
from steadyrun.transformers import _private
from tests.support.bits import bits, outcome
from tests.trainers.language import gpt, sentence, summary, trainer_for
from tests.trainers.resuming import NoisyStream, assert_resumes

BEST = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}


def training(extras=list, **options):
    def job(run):
        trainer = trainer_for(callbacks=extras(), **options)
        return summary(trainer, sr.transformers.train(run, trainer))

    return job


class Nudge(TrainerCallback):
    """It changes the weights as an epoch begins, and keeps a count that nothing exports."""

    steps = 0

    @torch.no_grad()
    def on_epoch_begin(self, args, state, control, model, **_):
        model.transformer.ln_f.bias += torch.randn(8) / (10 + state.global_step + self.steps)

    def on_step_end(self, args, state, control, **_):
        self.steps += 1


class Crash(TrainerCallback):
    def __init__(self, hook=None, step=None, action=lambda: 1 / 0):
        def act(args, state, control, **_):
            if state.global_step == step:
                action()

        if hook:
            setattr(self, hook, act)


@pytest.mark.slow
def test_epochs_with_accumulation_evaluation_and_early_stopping(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}
    job = training(
        lambda: [Nudge(), EarlyStoppingCallback(4, early_stopping_threshold=9)],
        gradient_accumulation_steps=2,
        metric_for_best_model="loss",
        lr_scheduler_type="reduce_lr_on_plateau",
        lr_scheduler_kwargs={"patience": 0, "threshold": 0.9},
        num_train_epochs=5,
        **options,
    )
    seen, steps = assert_resumes(job, tmp_path, best="min:eval_loss")
    assert steps == seen["output"][0] == 10
    rows = sr.read_metrics(tmp_path / "whole")
    assert [row["step"] for row in rows if "eval_loss" in row] == [0, 2, 4, 6, 8, 10]


def test_max_steps_on_a_stream_in_bf16(tmp_path):
    options = {"max_steps": 5, "bf16": True, "gradient_accumulation_steps": 2}
    assert assert_resumes(training(data=NoisyStream(8, sentence), **options), tmp_path)[1] == 5


def test_without_chance_it_trains_as_the_trainer_does():
    def build():
        torch.manual_seed(0)
        model = gpt(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
        data = [sentence(index) for index in range(10)]
        return trainer_for(model, data, gradient_accumulation_steps=2, num_train_epochs=2.5)

    with sr.Run("run") as run:
        ours = summary(trainer := build(), sr.transformers.train(run, trainer))
    stock = build()
    assert ours == summary(stock, stock.train())


@pytest.mark.parametrize("hook", ["on_prediction_step", "on_epoch_end"])
@pytest.mark.slow
def test_the_best_model_is_loaded_after_a_crash(hook):
    def start(name, *crash):
        options = {"output_dir": f"{name}-output", "save_total_limit": 1, "greater_is_better": True}
        with sr.Run(name, save_every=4) as run:
            trainer = trainer_for(callbacks=[Crash(*crash)] if crash else [], **BEST, **options)
            seen = summary(trainer, sr.transformers.train(run, trainer))
        trainer.save_model(f"{name}-model")
        assert (
            bits(type(trainer.model).from_pretrained(f"{name}-model").state_dict())
            == seen["weights"]
        )
        return seen, outcome(name)

    for step in (5, 15):
        with pytest.raises(ZeroDivisionError):
            start("crashed", hook, step)
    seen, stored = start("whole")
    assert start("crashed") == (seen, stored)
    sr.load_weights("whole", last := gpt())
    assert seen["state"][3] < 15 and bits(last.state_dict()) != seen["weights"]
    shutil.rmtree("whole-output")
    with pytest.raises(CheckpointError, match="load_best_model_at_end needs"):
        start("whole")


@pytest.mark.slow
def test_each_point_of_a_sweep_loads_its_own_best_model(monkeypatch):
    def point(rate):
        monkeypatch.setenv("STEADYRUN_DIR", f"sweep/lr={rate}")
        with sr.Run("run") as run:
            return training(max_steps=2, learning_rate=rate, **BEST)(run)

    first = point(0.1)
    assert point(0.01) != first == point(0.1)


@pytest.mark.slow
def test_float16_with_a_scaler_that_overflows_and_grows(tmp_path):
    def job(run):
        trainer = trainer_for(max_steps=8, optim="adamw_torch")
        scaler = torch.amp.GradScaler("cpu", 2.0**20, growth_interval=2)
        # Accelerate makes a scaler only for accelerators, and these are the rest of fp16=True.
        vars(trainer.accelerator).update(scaler=scaler, native_amp=True)
        vars(trainer.accelerator.state)["_mixed_precision"] = "fp16"
        try:
            seen = summary(trainer, sr.transformers.train(run, trainer))
        finally:
            vars(trainer.accelerator.state)["_mixed_precision"] = "no"
        assert 0 < trainer.lr_scheduler.last_epoch < 8  # it waits where a step is skipped
        return {"history": repr(seen.pop("history"))} | seen | scaler.state_dict()

    assert_resumes(job, tmp_path, [2, 7])


def test_a_step_that_replaces_the_scheduler_is_refused_and_not_stored():
    def replace():
        trainer.lr_scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizer, 1)

    trainer = trainer_for(callbacks=[Crash("on_step_end", 2, replace)])
    with pytest.raises(UsageError, match="replaced the trainer's sched"):
        sr.transformers.train(sr.Run("run", save_every=1), trainer)
    assert sr.checkpoint.find("run").name == "step-00000001"


def test_a_signal_saves_and_stops():
    crash = Crash("on_step_begin", 2, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(sr.Stopped):
        training(lambda: [crash])(sr.Run("run"))  # `train` opens it
    [record] = sr.read_runs("run")
    assert (record["status"], record["step"]) == ("stopped", 3)


@pytest.mark.slow
def test_a_higher_limit_goes_on_within_the_epoch():
    def start(name, steps):
        with sr.Run(name) as run:
            return training(max_steps=steps, lr_scheduler_type="constant")(run)

    start("raised", 3)
    assert start("raised", 7) == start("whole", 7)


def test_a_changed_setting_is_refused_until_it_is_allowed():
    def start(steps, allowed=(), **options):
        with sr.Run("run", allow_change=allowed) as run:
            return training(max_steps=steps, logging_steps=1, **options)(run)["history"]

    start(2)
    with pytest.raises(ChangeError, match=r"trainer.max_grad_norm: 1.0 -> 2.0"):
        start(4, max_grad_norm=2.0)
    with pytest.raises(ChangeError, match=r"opt.0.lr: 0.01 -> 0.02"):
        start(4, learning_rate=0.02)
    history = start(4, "lr", learning_rate=0.02, run_name="other", output_dir="other")
    assert [row["learning_rate"] for row in history[:4]] == [0.01, 0.005, 0.01, 0.005]


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("deepspeed", "zero3.json", "DeepSpeed keeps state"),
        ("auto_find_batch_size", True, "the free memory"),
        ("enable_jit_checkpoint", True, "would take SIGTERM"),
        ("optim", "galore_adamw_layerwise", "during the backward pass"),
    ],
)
def test_what_cannot_be_exact_is_refused(name, value, reason):
    setattr((trainer := trainer_for()).args, name, value)
    with pytest.raises(UsageError, match=reason):
        sr.transformers.train(sr.Run("run"), trainer)
    assert trainer.state.global_step == 0


def test_another_resume_loop_or_version_is_refused(monkeypatch):
    trainer = trainer_for()
    with pytest.raises(UsageError, match="leave out resume_from_checkpoint"):
        sr.transformers.train(sr.Run("run"), trainer, resume_from_checkpoint=True)
    trainer.train = lambda: trainer.callback_handler.on_train_begin(None, None, None)
    with pytest.raises(UsageError, match="a training loop that steadyrun does not know"):
        sr.transformers.train(sr.Run("run"), trainer)
    monkeypatch.setattr(_private.transformers, "__version__", "6.0.0")
    with pytest.raises(UsageError, match="not been tested with transformers 6"):
        sr.transformers.train(sr.Run("run"), trainer)


def test_a_fresh_machine_goes_on_from_the_mirror_and_loads_the_best(tmp_path):
    def start(name, stop_at=None, **options):
        crash = Crash("on_step_end", stop_at, lambda: signal.raise_signal(signal.SIGTERM))
        with sr.Run(tmp_path / name, best="min:eval_loss", **options) as run:
            return training(lambda: [crash], num_train_epochs=3, **BEST)(run)

    with pytest.raises(sr.Stopped):
        start("lost", stop_at=5, mirror=tmp_path / "mirror")
    assert start("fresh", mirror=tmp_path / "mirror") == start("whole")
