"""Gradients that outlive a step, as in accumulation by hand or a GAN's second backward pass.

Those that an optimizer has applied are only waiting to be zeroed, and are not stored.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.optim import Optimizer

from steadyrun import _torch_private
from steadyrun.checkpoint._memory import is_sharded
from steadyrun.checkpoint._reader import Reader
from steadyrun.checkpoint._values import Place
from steadyrun.run._tracked import shaped_for

_ZERO = "zero"  # not the same as no gradient: AdamW skips a parameter that has none


class Gradients:
    def __init__(self, current_step: Callable[[], int]) -> None:
        self._current_step = current_step
        self._hooks: list[Any] = []
        # For each optimizer: its last step, and a witness in each group. All would cost too much.
        self._applied: dict[Optimizer, tuple[int, list[_Witness]]] = {}

    def watch(self, optimizer: Optimizer) -> None:
        with suppress(AttributeError):  # a wrapper that skips Optimizer.__init__ has no hooks
            self._hooks.append(optimizer.register_step_post_hook(self._after_step))

    def close(self) -> None:
        self._applied.clear()
        while self._hooks:
            self._hooks.pop().remove()

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        witnesses = [_Witness(g["params"][-1]) for g in optimizer.param_groups if g["params"]]
        self._applied[optimizer] = self._current_step(), witnesses

    def state(self, parameters: dict[str, torch.Tensor]) -> dict[str, Any]:
        spent = {
            id(parameter)
            for optimizer, (step, witnesses) in self._applied.items()
            if step == self._current_step() and not any(w.saw_a_change() for w in witnesses)
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        state: dict[str, Any] = {}
        for name, parameter in parameters.items():
            if (gradient := parameter.grad) is None or (
                gradient.is_sparse and id(parameter) in spent
            ):
                continue
            matters = id(parameter) not in spent and _may_be_nonzero(gradient)
            state[name] = gradient if matters else _ZERO
        return state

    def load(self, reader: Reader, entry: str, parameters: dict[str, torch.Tensor]) -> None:
        def into(place: Place, stored: torch.Tensor) -> torch.Tensor | None:
            parameter = parameters.get(str(place[1])) if len(place) == 2 else None
            return None if parameter is None else shaped_for(parameter, stored)

        gradients = reader.read(entry, into=into)
        for name, parameter in parameters.items():
            if (gradient := gradients.get(name)) is None or not parameter.requires_grad:
                parameter.grad = None  # a trial pass before the loop may have left one
                continue
            if isinstance(gradient, str):
                gradient = torch.zeros_like(parameter)
            if parameter.grad is None or parameter.grad.is_sparse or gradient.is_sparse:
                parameter.grad = gradient.to(parameter.device)
            else:  # a CUDA graph may write to this one
                parameter.grad.detach().copy_(gradient)


class _Witness:
    """Tells whether a parameter's gradient has changed since, without keeping its memory alive."""

    __slots__ = ("_gradient", "_parameter", "_version")

    def __init__(self, parameter: torch.Tensor) -> None:
        self._parameter = parameter
        gradient = parameter.grad
        self._gradient = None if gradient is None else weakref.ref(gradient)
        self._version = None if gradient is None else _torch_private.version(gradient)

    def saw_a_change(self) -> bool:
        if (gradient := self._parameter.grad) is None:
            return False
        same = self._gradient is not None and self._gradient() is gradient
        return not same or _torch_private.version(gradient) != self._version


def _may_be_nonzero(gradient: torch.Tensor) -> bool:
    # The ranks must agree about a sharded one, and each sees only its own part.
    return gradient.is_sparse or is_sharded(gradient) or bool(gradient.any())
