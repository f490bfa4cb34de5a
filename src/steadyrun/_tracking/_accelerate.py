"""Accelerate's `Accelerator`, and the wrappers that its `prepare` puts around what it is given."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from steadyrun._collector import instances_of
from steadyrun._lazy import loaded_types
from steadyrun._nested import StateDict
from steadyrun._tracking._adapter import Adapter, Settings
from steadyrun._tracking._optimizers import OptimizerAdapter
from steadyrun._tracking._schedulers import SchedulerAdapter
from steadyrun._tracking._stored import Stored


class AcceleratorAdapter(Adapter):
    adapts = "accelerate.accelerator:Accelerator"
    follows_config = True

    def capture(self) -> StateDict:
        steps = self.obj.gradient_accumulation_steps
        return {"gradient_accumulation_steps": steps, **_progress(self.obj, self.obj.scaler)}

    def settings(self) -> Settings:
        return {("gradient_accumulation_steps",): self.obj.gradient_accumulation_steps}

    def restore(self, stored: Stored) -> None:
        state = stored.read()
        self.obj.gradient_accumulation_steps = state["gradient_accumulation_steps"]
        _go_on(self.obj, self.obj.scaler, state)

    def parts(self) -> dict[str, object]:
        """What its own `save_state` would store, but for the loaders, which `run.steps` has."""
        groups = {"model": self.obj._models, "optimizer": self.obj._optimizers}
        groups |= {"scheduler": self.obj._schedulers, "object": self.obj._custom_objects}
        return {
            f"{kind}{i}": part for kind, group in groups.items() for i, part in enumerate(group)
        }


class AcceleratedOptimizerAdapter(OptimizerAdapter):
    """When it steps depends on its accelerator's count and scaler, tracked or not."""

    adapts = "accelerate.optimizer:AcceleratedOptimizer"

    @property
    def core(self) -> Any:
        return self.obj.optimizer

    def notes(self) -> StateDict:
        progress = _progress(self._accelerator, self.obj.scaler)
        return super().notes() | {"accelerate": progress | {"skipped": self.obj._is_overflow}}

    def restore(self, stored: Stored) -> None:
        super().restore(stored)
        if state := stored.notes.get("accelerate"):  # it may have been tracked without a wrapper
            _go_on(self._accelerator, self.obj.scaler, state)
            self.obj._is_overflow = state["skipped"]

    @cached_property
    def _accelerator(self) -> object:
        found = instances_of(*loaded_types("accelerate.accelerator", "Accelerator"))
        return next((a for a in found if self.obj in getattr(a, "_optimizers", ())), None)


class AcceleratedSchedulerAdapter(SchedulerAdapter):
    adapts = "accelerate.scheduler:AcceleratedScheduler"
    kind = "object"  # as stored runs have it
    counters = ("last_epoch",)  # the wrapper adds the batches that it skips to `_step_count`

    @classmethod
    def accepts(cls, obj: Any) -> bool:
        return super().accepts(obj) and isinstance(obj.scheduler, LRScheduler)

    @property
    def core(self) -> Any:
        return self.obj.scheduler


def _progress(accelerator: Any, scaler: Any) -> StateDict:
    state = {"scaler": scaler and scaler.state_dict()}
    if accelerator is not None:
        state |= {"step": accelerator.step, "sync_gradients": accelerator.sync_gradients}
    return state


def _go_on(accelerator: Any, scaler: Any, state: StateDict) -> None:
    if scaler is not None and state["scaler"]:  # its settings are the script's
        moving = {key: state["scaler"][key] for key in ("scale", "_growth_tracker")}
        scaler.load_state_dict(scaler.state_dict() | moving)
    if accelerator is not None and "step" in state:
        accelerator.step, accelerator.sync_gradients = state["step"], state["sync_gradients"]
