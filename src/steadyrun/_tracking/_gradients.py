"""Gradients that outlive a step, as in accumulation by hand or a GAN's second backward pass.

Those that an optimizer has applied are only waiting to be zeroed, and are not stored.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch.optim import Optimizer

from steadyrun import _torch_private
from steadyrun._format import Place
from steadyrun._tensors import is_sharded
from steadyrun._tracking._tracked import shaped_for
from steadyrun.checkpoint import Reader

_ZERO = "zero"  # not the same as no gradient: AdamW skips a parameter that has none
_WITNESSES = 32  # for each optimizer; each costs half a microsecond a step


class Gradients:
    def __init__(self, current_step: Callable[[], int]) -> None:
        self._current_step = current_step
        self._hooks: list[Any] = []
        self._optimizers: list[Optimizer] = []
        # For each optimizer: its last step, and some of its gradients as they were then.
        self._applied: dict[Optimizer, tuple[int, list[_Witness]]] = {}

    def watch(self, optimizer: Optimizer) -> None:
        self._optimizers.append(optimizer)
        with suppress(AttributeError):  # a wrapper that skips Optimizer.__init__ has no hooks
            self._hooks.append(optimizer.register_step_post_hook(self._after_step))

    def close(self) -> None:
        self._applied.clear()
        self._optimizers.clear()
        while self._hooks:
            self._hooks.pop().remove()

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        groups = [group["params"] for group in optimizer.param_groups]
        stride = sum(map(len, groups)) // (_WITNESSES + 1) + 1
        witnesses = [_Witness(p) for group in groups for p in group[::-stride]]
        if not any(witness.had_one for witness in witnesses):  # only such a one sees zero_grad()
            with_one = (p for group in groups for p in reversed(group) if p.grad is not None)
            witnesses += map(_Witness, islice(with_one, 1))
        self._applied[optimizer] = self._current_step(), witnesses

    def state(self, parameters: dict[str, torch.Tensor]) -> dict[str, Any]:
        spent = {
            id(parameter)
            for optimizer, (step, witnesses) in self._applied.items()
            if step == self._current_step()
            and any(witness.had_one for witness in witnesses)
            and not any(witness.saw_a_change() for witness in witnesses)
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
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        fused = {id(p) for group in groups if group.get("fused") for p in group["params"]}

        def into(place: Place, stored: torch.Tensor) -> torch.Tensor | None:
            parameter = parameters.get(str(place[1])) if len(place) == 2 else None
            if parameter is None:
                return None
            return shaped_for(parameter, stored, its_layout=id(parameter) in fused)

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

    __slots__ = ("_gradient", "_parameter", "_version", "had_one")

    def __init__(self, parameter: torch.Tensor) -> None:
        self._parameter = parameter
        gradient = parameter.grad
        self.had_one = gradient is not None
        self._gradient = None if gradient is None else weakref.ref(gradient)
        self._version = None if gradient is None else _torch_private.version(gradient)

    def saw_a_change(self) -> bool:
        if (gradient := self._parameter.grad) is None:
            return self.had_one
        same = self._gradient is not None and self._gradient() is gradient
        return not same or _torch_private.version(gradient) != self._version


def _may_be_nonzero(gradient: torch.Tensor) -> bool:
    # The ranks must agree about a sharded one, and each sees only its own part.
    return gradient.is_sparse or is_sharded(gradient) or bool(gradient.any())
