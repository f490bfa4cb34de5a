"""sr.lightning.fit ends with the same bits from every step."""

import signal
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader, TensorDataset

import steadyrun as sr
from steadyrun.errors import ChangeError, UsageError
from tests.support.bits import bits, outcome
from tests.trainers import modules
from tests.trainers.modules import Adversarial, Data, Plain, Rich, loader, summary, trainer_for
from tests.trainers.resuming import NoisyStream, assert_resumes

needs_averaging = pytest.mark.skipif(
    not hasattr(callbacks, "WeightAveraging"), reason="came with Lightning 2.6"
)


def fitting(module=Plain, data=loader, extras=list, **options):
    def job(run):
        trainer = trainer_for(callbacks=extras(), **options)
        sr.lightning.fit(run, trainer, module(), data())
        return summary(trainer)

    return job


def test_hooks_metrics_schedulers_and_early_stopping(tmp_path):
    def extras():
        return [callbacks.EarlyStopping("val", min_delta=9, patience=1), modules.Teacher()]

    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "val_check_interval": 2}
    job = fitting(Rich, Data, extras, max_epochs=9, min_epochs=2, **options)
    seen, steps = assert_resumes(job, tmp_path, best="min:val")
    assert (steps, seen["counters"]) == (10, (6, 2, True))
    [row] = (row for row in sr.read_metrics(tmp_path / "whole") if row["step"] == 5)
    assert row.keys() >= {"loss_step", "loss_epoch", "mean", "worst", "spread"}


@pytest.mark.slow
def test_two_optimizers_on_loaders_of_two_lengths(tmp_path):
    def data():
        return {"real": loader(4), "other": loader(6)}

    assert assert_resumes(fitting(Adversarial, data, max_steps=10), tmp_path)[1] == 5


@pytest.mark.slow
def test_a_stream_in_bf16_with_a_limit(tmp_path):
    def data():
        return DataLoader(NoisyStream(8, modules.sample), 2)

    for name, limit, steps in (("all", 1.0, 8), ("some", 3, 6)):
        job = fitting(data=data, max_epochs=2, precision="bf16-mixed", limit_train_batches=limit)
        assert assert_resumes(job, tmp_path / name, [2, 3, 4])[1] == steps


@pytest.mark.slow
def test_a_new_loader_in_each_epoch(tmp_path):
    class Growing(Data):
        def train_dataloader(self):
            return loader(4 + 2 * self.trainer.current_epoch)

    job = fitting(data=Growing, max_epochs=3, reload_dataloaders_every_n_epochs=1)
    assert assert_resumes(job, tmp_path, [2, 3, 5, 6])[1] == 9


@needs_averaging
def test_the_average_of_the_weights_is_the_runs_result(tmp_path):
    job = fitting(data=Data, extras=lambda: [callbacks.WeightAveraging()], max_epochs=2)
    seen, _ = assert_resumes(job, tmp_path, [3, 5, 10], best="min:val")
    sr.load_weights(tmp_path / "whole", model := Plain())
    assert bits(model.state_dict()) == seen["weights"]
    # The best is the average that was validated, which a run that ends there returns.
    rows = (row for row in sr.read_metrics(tmp_path / "whole") if "val" in row)
    step = min(rows, key=lambda row: row["val"])["step"]
    sr.load_weights(tmp_path / "whole", model, at="best")
    torch.default_generator.seed()
    shorter = fitting(data=Data, extras=lambda: [callbacks.WeightAveraging()], max_steps=step)
    with sr.Run("shorter") as run:
        assert bits(model.state_dict()) == shorter(run)["weights"]


@pytest.mark.slow
def test_stochastic_weight_averaging_and_its_last_pass_for_batch_norm(tmp_path):
    def job(run):
        trainer = trainer_for(callbacks=callbacks.StochasticWeightAveraging(0.01, 2), max_epochs=3)
        sr.lightning.fit(run, trainer, model := Plain(), loader(4))
        return summary(trainer) | {"momentum": model.net[1].momentum}

    seen, steps = assert_resumes(job, tmp_path)
    assert (steps, seen["momentum"]) == (8, 0.1)


@pytest.mark.slow
def test_unfreezing_by_a_callback(tmp_path):
    class Thaw(callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[0])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net[0], optimizer)

    class Tuned(Plain):
        def configure_optimizers(self):
            return torch.optim.Adam([p for p in self.parameters() if p.requires_grad])

    job = fitting(Tuned, lambda: loader(4), lambda: [Thaw()], max_epochs=3)
    assert_resumes(job, tmp_path, [2, 3, 5])


def test_without_chance_it_trains_as_lightning_does(tmp_path):
    class Certain(Rich):
        on_train_epoch_start = pl.LightningModule.on_train_epoch_start

        def __init__(self):
            torch.manual_seed(0)
            super().__init__()
            self.net[2].p = 0

    x = torch.arange(40.0).view(10, 4).sin()
    data = DataLoader(TensorDataset(x, torch.arange(10) % 2), 2)
    stock, ours = (
        trainer_for(max_steps=8, accumulate_grad_batches=2, logger=pl.loggers.CSVLogger(name))
        for name in ("stock", "ours")
    )
    stock.fit(Certain(), data, data)
    with sr.Run(tmp_path / "run") as run:
        sr.lightning.fit(run, ours, Certain(), data, data)
    for trainer in (stock, ours):
        del trainer.callback_metrics["spread"]
    assert summary(ours) == summary(stock)
    assert ours.train_dataloader is data
    lines = [Path(t.logger.log_dir, "metrics.csv").read_text().splitlines() for t in (stock, ours)]
    assert len(lines[0]) == len(lines[1]) > 8


class Crash(pl.Callback):
    def __init__(self, hook=None, step=None, action=None):
        def act(trainer, *_):
            if trainer.global_step == step:
                action() if action else 1 / 0

        if hook:
            setattr(self, hook, act)


@pytest.mark.parametrize("hook", ["on_validation_batch_end", "on_train_epoch_end"])
@pytest.mark.slow
def test_model_checkpoint_goes_on_after_a_crash(hook, tmp_path):
    def start(name, *crash):
        saver = callbacks.ModelCheckpoint(f"{name}/checkpoints", "{step}", "val", save_last=True)
        job = fitting(
            data=Data,
            extras=lambda: [saver, Crash(*crash)] if crash else [saver],
            max_epochs=3,
            enable_checkpointing=True,
        )
        with sr.Run(name, save_every=7) as run:
            seen = job(run)
        files = sorted(path.name for path in Path(saver.dirpath).glob("*.ckpt"))
        return seen, outcome(name), files, Path(saver.best_model_path).name, saver.best_model_score

    for step in (5, 15):
        with pytest.raises(ZeroDivisionError):
            start("crashed", hook, step)
    assert start("crashed") == start("whole")


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGTERM, sr.Stopped), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_saves_and_stops(number, error):
    crash = Crash("on_train_batch_start", 2, lambda: signal.raise_signal(number))
    with pytest.raises(error):
        fitting(extras=lambda: [crash], max_epochs=1)(sr.Run("run"))  # `fit` opens it
    [record] = sr.read_runs("run")
    assert (record["status"], record["step"]) == ("stopped", 3)


def test_a_higher_limit_goes_on_within_the_epoch():
    def start(name, steps):
        with sr.Run(name) as run:
            return fitting(max_steps=steps)(run)

    start("raised", 7)
    raised, whole = start("raised", 12), start("whole", 12)
    assert (raised["weights"], raised["counters"]) == (whole["weights"], whole["counters"])


def test_a_changed_setting_is_refused_until_it_is_allowed():
    def start(epochs, clip, **options):
        with sr.Run("run", **options) as run:
            trainer = trainer_for(max_epochs=epochs, gradient_clip_val=clip)
            sr.lightning.fit(run, trainer, Plain(), loader(4))
        return trainer

    start(1, 1.0)
    with pytest.raises(ChangeError, match=r"trainer.gradient_clip_val: 1.0 -> 2.0"):
        start(2, 2.0)
    trainer = start(2, 2.0, allow_change="gradient_clip_val")
    assert (trainer.gradient_clip_val, trainer.global_step) == (2.0, 4)


@pytest.mark.slow
def test_two_fits_are_two_phases(tmp_path):
    class Halve(pl.Callback):
        def on_train_end(self, trainer, module):
            module.net[0].weight.data /= 2

    def job(run):
        model = Plain()
        for _ in range(2):
            trainer = trainer_for(max_epochs=1, callbacks=Halve())
            sr.lightning.fit(run, trainer, model, loader(4))
        return summary(trainer)

    assert assert_resumes(job, tmp_path)[1] == 4


@pytest.mark.parametrize(
    ("options", "arguments", "reason"),
    [
        ({}, {"ckpt_path": "last"}, "leave out ckpt_path"),
        ({"strategy": "ddp_spawn"}, {}, "spawned copies"),
        ({"strategy": "ddp", "devices": 2}, {}, "not open yet"),
        ({"strategy": pl.strategies.ModelParallelStrategy()}, {}, "ModelParallelStrategy keeps"),
        ({"reload_dataloaders_every_n_epochs": 2}, {}, "to 1 or 0"),
        ({"callbacks": [callbacks.LearningRateFinder()]}, {}, "would search again"),
    ],
)
def test_what_cannot_be_exact_is_refused(options, arguments, reason):
    with pytest.raises(UsageError, match=reason), sr.Run("run") as run:
        sr.lightning.fit(run, trainer_for(max_epochs=1, **options), Plain(), loader(), **arguments)
    assert run.step == 0


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end"])
def test_a_step_that_replaces_the_optimizer_is_refused_and_not_stored(hook):
    def replace(trainer, *_):
        if trainer.global_step == (2 if hook == "on_train_epoch_end" else 1):
            trainer.strategy.setup_optimizers(trainer)

    job = fitting(
        data=lambda: loader(4),
        extras=lambda: callbacks.LambdaCallback(**{hook: replace}),
        max_epochs=1,
    )
    with pytest.raises(UsageError, match="replaced the trainer's opt"):
        job(sr.Run("run", save_every=1))
    assert len(list(Path("run").glob("checkpoints/*"))) == (hook == "on_train_epoch_end")


def test_spike_detection_keeps_its_running_mean(tmp_path):
    def job(run):
        spikes = callbacks.SpikeDetection(window=3, atol=1e9)
        seen = fitting(extras=lambda: [spikes], max_steps=4)(run)
        return seen | {"mean": spikes.running_mean.compute().item()}

    assert_resumes(job, tmp_path, [3])


def test_float16_with_a_scaler_that_overflows_and_grows(tmp_path):
    def job(run):
        scaler = torch.amp.GradScaler("cpu", 2.0**18, growth_interval=2)
        plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        seen = fitting(max_epochs=2, plugins=plugin, gradient_clip_val=1)(run)
        assert scaler.get_scale() < 2.0**18
        return seen | scaler.state_dict()

    assert_resumes(job, tmp_path, [3, 8])


def test_an_unknown_lightning_is_refused(monkeypatch):
    job = fitting(max_steps=1)
    monkeypatch.setattr(pl, "__version__", "2.99.0")
    with pytest.raises(UsageError, match=r"not been tested with lightning 2\.99"):
        job(sr.Run("run"))
    monkeypatch.setenv("STEADYRUN_UNTESTED_TRAINER", "1")
    assert job(sr.Run("run"))["counters"][0] == 1
    del (trainer := trainer_for()).fit_loop._data_fetcher
    with pytest.raises(UsageError, match=r"has no `fit_loop\._data_fetcher`"):
        sr.lightning.fit(sr.Run("other"), trainer, Plain())


def test_a_fresh_machine_goes_on_from_the_mirror(tmp_path):
    class Preempt(pl.Callback):
        def on_train_batch_end(self, *_):
            if (run.dir.name, run.step) == ("lost", 3):
                signal.raise_signal(signal.SIGTERM)

    job, mirror = fitting(extras=lambda: [Preempt()], max_epochs=2), tmp_path / "mirror"
    with pytest.raises(sr.Stopped), sr.Run(tmp_path / "lost", mirror=mirror) as run:
        job(run)
    for name, place in (("fresh", mirror), ("whole", None)):
        with sr.Run(tmp_path / name, mirror=place) as run:
            assert run.resumed == (name == "fresh")
            job(run)
    assert outcome(tmp_path / "fresh") == outcome(mirror) == outcome(tmp_path / "whole")
