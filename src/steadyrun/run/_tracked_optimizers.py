"""Optimizers, with any gradients that they have yet to apply."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.optim import Optimizer

from steadyrun.checkpoint._memory import is_lazy, is_sharded
from steadyrun.checkpoint._reader import Into
from steadyrun.checkpoint._values import Place
from steadyrun.run._tracked import Tracked


class TrackedOptimizer(Tracked):
    kind = "optimizer"
    obj: Optimizer

    def __init__(self, name: str, obj: Optimizer, current_step: Callable[[], int]) -> None:
        super().__init__(name, obj)
        self._current_step, self._applied_at = current_step, 0
        self._hook = None
        with suppress(AttributeError):  # a wrapper that skips Optimizer.__init__ has no hooks
            self._hook = obj.register_step_post_hook(self._after_step)

    def _after_step(self, *_: object) -> None:
        self._applied_at = self._current_step()

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.obj.param_groups for parameter in group["params"]]

    def waiting_gradients(self) -> dict[int, torch.Tensor]:
        """What a loop that accumulates across steps has gathered. Applied ones are not stored."""
        if self._hook is None or self._applied_at == self._current_step():
            return {}
        return {i: p.grad for i, p in enumerate(self.parameters()) if p.grad is not None}

    def set_gradients(self, gradients: dict[int, torch.Tensor]) -> None:
        parameters = self.parameters()
        for index, gradient in gradients.items():
            parameters[index].grad = gradient.to(parameters[index].device)

    def notes(self) -> Any:
        groups = [group["params"] for group in self.obj.param_groups]
        return [[None if is_lazy(p) else list(p.shape) for p in group] for group in groups]

    def check(self, outline: Any, notes: Any) -> None:
        now = self.notes()
        sizes = [[len(group) for group in groups] for groups in (notes, now)]
        if sizes[0] != sizes[1]:
            raise self.misfit([f"its groups had {sizes[0]} parameters, and now have {sizes[1]}"])
        problems = [
            f"parameter {index} of group {number} had shape {old}, and now has {new}"
            for number, pair in enumerate(zip(notes, now, strict=True))
            for index, (old, new) in enumerate(zip(*pair, strict=True))
            if old != new and None not in (old, new)
        ]
        if problems:
            raise self.misfit(problems)

    def destinations(self, notes: Any) -> Into:
        """A fresh optimizer has no state to show a layout, so its parameters do."""
        parameters = self.parameters()

        def into(place: Place, stored: torch.Tensor) -> torch.Tensor | None:
            index = place[2] if len(place) > 2 else None  # of the state or of a gradient
            if place[1] == "param_groups" or not isinstance(index, int) or index >= len(parameters):
                return None
            parameter = parameters[index]
            if is_sharded(parameter) and parameter.shape == stored.shape:
                return torch.empty_like(parameter, dtype=stored.dtype)
            return None

        return into

    def set(self, stored: Any, notes: Any) -> None:
        self.obj.load_state_dict(stored)
        if type(self.obj).load_state_dict is not Optimizer.load_state_dict:
            return
        # torch casts all state to its parameter's dtype, which rounds fp32 moments of bf16 weights.
        for index, parameter in enumerate(self.parameters()):
            for key, value in stored["state"].get(index, {}).items():
                loaded = self.obj.state[parameter].get(key)
                if not isinstance(value, torch.Tensor):
                    self.obj.state[parameter][key] = value
                elif isinstance(loaded, torch.Tensor) and loaded.dtype != value.dtype:
                    self.obj.state[parameter][key] = value.to(loaded.device)
