"""What a checkpoint holds of a Lightning trainer."""

from __future__ import annotations

from typing import Any

from steadyrun._nested import StateDict
from steadyrun._tracking import Companion
from steadyrun._trainers import Callbacks, Generators, Settings, unique_names
from steadyrun.lightning._callbacks import companion_of, only_shows, overrides
from steadyrun.lightning._private import Internals

_SETTINGS = (
    "accumulate_grad_batches",
    "check_val_every_n_epoch",
    "gradient_clip_val",
    "limit_train_batches",
    "limit_val_batches",
    "min_epochs",
    "min_steps",
    "overfit_batches",
    "precision",
    "reload_dataloaders_every_n_epochs",
    "val_check_interval",
)


def objects_of(inside: Internals, progress: Progress) -> dict[str, Any]:
    """By their names in the checkpoint, in the order in which they are restored."""
    trainer, module = inside.trainer, inside.trainer.lightning_module
    objects = {"model": module, **optimization_of(trainer)}
    if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
        objects["scaler"] = scaler
    objects["trainer"] = Settings(_settings_of(trainer))
    objects["hparams"] = Settings(dict(module.hparams))
    objects["progress"] = progress
    objects["validation"] = Generators(*inside.validation_loaders)
    holders = list(unique_names(trainer.callbacks))
    if trainer.datamodule is not None:
        holders.append(("datamodule", trainer.datamodule))
    plain = Callbacks()
    companions: dict[str, Companion] = {"callbacks": plain}
    for name, holder in holders:
        if (companion := companion_of(holder, inside)) is not None:
            companions[name] = companion
        elif not only_shows(holder, inside.pl):
            plain.by_name[name] = holder
    for name, companion in companions.items():
        objects[name] = companion
        objects |= {f"{name}.{key}": part for key, part in companion.parts(objects).items()}
    # What nothing reads back is no state.
    if any(overrides(one, "on_load_checkpoint", inside.pl) for one in (module, *trainer.callbacks)):
        objects["hooks"] = Hooks(inside)
    return objects


def optimization_of(trainer: Any) -> dict[str, Any]:
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    groups = {"opt": trainer.optimizers, "sched": schedulers}
    return {f"{kind}{i or ''}": one for kind in groups for i, one in enumerate(groups[kind])}


def _settings_of(trainer: Any) -> dict[str, Any]:
    settings = {name: getattr(trainer, name) for name in _SETTINGS}
    clipping = trainer.gradient_clip_algorithm
    settings["gradient_clip_algorithm"] = clipping and clipping.value
    for index, config in enumerate(trainer.lr_scheduler_configs):
        names = "interval", "frequency", "monitor"
        settings[f"sched{index or ''}"] = {name: getattr(config, name) for name in names}
    return settings


class Progress(Companion):
    """The trainer's counters, and what `self.log` has gathered for means and monitors."""

    def __init__(self, inside: Internals) -> None:
        # Of the trainer's attributes, only those that callbacks change as a schedule.
        super().__init__(inside.trainer, only=("accumulate_grad_batches", "gradient_clip_val"))
        self._inside = inside
        self.at_epoch_start = inside.counters()
        self.has_ended = False

    def state_dict(self) -> StateDict:
        return {
            "counters": self._inside.counters(),
            "at_epoch_start": self.at_epoch_start,
            "should_stop": bool(self._inside.trainer.should_stop),
            "has_ended": self.has_ended,
        }

    def load_state_dict(self, state: StateDict) -> None:
        self._inside.set_counters(state["counters"])
        self._inside.trainer.should_stop = state["should_stop"]
        self.at_epoch_start, self.has_ended = state["at_epoch_start"], state["has_ended"]

    def notes(self) -> StateDict:
        return self._inside.logged()

    def load_notes(self, notes: StateDict) -> None:
        self._inside.set_logged(notes)


class Hooks(Companion):
    """What `on_save_checkpoint` adds to a checkpoint of Lightning's, or replaces in it."""

    def __init__(self, inside: Internals) -> None:
        super().__init__()
        self._inside, self._trainer = inside, inside.trainer

    def _plain_checkpoint(self) -> StateDict:
        trainer, module = self._trainer, self._trainer.lightning_module
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": self._inside.pl.__version__,
            "state_dict": module.state_dict(),
            "loops": {"fit_loop": self._inside.counters()},
            "callbacks": {one.state_key: s for one in trainer.callbacks if (s := one.state_dict())},
            "optimizer_states": [optimizer.state_dict() for optimizer in trainer.optimizers],
            "lr_schedulers": [one.scheduler.state_dict() for one in trainer.lr_scheduler_configs],
            "hyper_parameters": dict(module.hparams),
        }

    def state_dict(self) -> StateDict:
        trainer, module = self._trainer, self._trainer.lightning_module
        plain = self._plain_checkpoint()
        entries = {key: dict(value) for key, value in plain.items() if isinstance(value, dict)}
        checkpoint = dict(plain)
        for callback in trainer.callbacks:
            callback.on_save_checkpoint(trainer, module, checkpoint)
        module.on_save_checkpoint(checkpoint)
        homes = {id(plain[key]): key for key in entries}
        new = _new_in(checkpoint, plain)
        return {
            "within": {key: _new_in(plain[key], before) for key, before in entries.items()},
            "moved": {key: homes[id(value)] for key, value in new.items() if id(value) in homes},
            "added": {key: value for key, value in new.items() if id(value) not in homes},
        }

    def load_state_dict(self, state: StateDict) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        checkpoint = self._plain_checkpoint()
        for key, entries in state["within"].items():
            checkpoint[key].update(entries)
        checkpoint |= {key: checkpoint[home] for key, home in state["moved"].items()}
        checkpoint |= state["added"]
        module.on_load_checkpoint(checkpoint)
        for callback in trainer.callbacks:
            callback.on_load_checkpoint(trainer, module, checkpoint)


def _new_in(now: dict[Any, Any], before: dict[Any, Any]) -> dict[Any, Any]:
    return {
        key: value for key, value in now.items() if key not in before or value is not before[key]
    }
