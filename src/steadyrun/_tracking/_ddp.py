"""What DistributedDataParallel must get back for a resumed step to sum as the original did.

DDP rebuilds its buckets after its first backward pass, in the order in which the gradients became
ready. From three ranks on, the bucket layout changes the order of the sums, and so the last bits.
We record those first passes, and on a resume repeat them with zero gradients.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from steadyrun._collector import instances_of
from steadyrun._nested import StateDict

_PASSES = 2  # with static_graph, the buckets settle only after the second
Pass = list[tuple[int, bool]]  # each parameter's index, and whether its gradient is sparse


def wrappers_of(modules: list[torch.nn.Module], trained: Iterable[torch.Tensor]) -> list[Wrapper]:
    """The DDP modules that hold any tracked parameter. Users often track only the inner model."""
    parameters = [*(p for module in modules for p in module.parameters()), *trained]
    position = {id(parameter): index for index, parameter in enumerate(parameters)}

    def scan() -> list[tuple[int, Any]]:
        tracked = (child for module in modules for child in module.modules())
        built = (
            o for o in instances_of(DistributedDataParallel, known=tracked) if hasattr(o, "reducer")
        )
        held = (([position[id(p)] for p in d.parameters() if id(p) in position], d) for d in built)
        return [(min(indexes), ddp) for indexes, ddp in held if indexes]

    if len(found := scan()) > 1:  # one may be a discarded wrapper, still there on some ranks only
        del found
        gc.collect()
        found = scan()
    return [Wrapper(ddp) for _, ddp in sorted(found, key=lambda pair: pair[0])]


class Wrapper:
    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.ddp = ddp
        self._parameters = list(ddp.parameters())
        self._training = [i for i, p in enumerate(self._parameters) if p.requires_grad]
        self._passes: list[dict[int, bool]] = []
        rebuilds = ddp.static_graph or not ddp.find_unused_parameters
        self._hooks = [
            self._parameters[i].register_post_accumulate_grad_hook(partial(self._ready, i))
            for i in (self._training if rebuilds else ())
        ]

    def _ready(self, index: int, parameter: torch.Tensor) -> None:
        if not self.ddp.require_backward_grad_sync or parameter.grad is None:
            return
        if not self._passes or index in self._passes[-1]:
            self._passes.append({})
        self._passes[-1][index] = parameter.grad.is_sparse

    def after_step(self) -> None:
        if self._hooks and len(self._passes) >= _PASSES:
            self.close()

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def state(self) -> StateDict:
        return {
            "passes": [list(order.items()) for order in self._passes[:_PASSES]],
            "training": self._training,
            "syncs_buffers": self.ddp.require_forward_param_sync,
        }

    def load(self, state: StateDict) -> None:
        if state["training"] == self._training:
            module, gradients = self.ddp.module, [p.grad for p in self._parameters]
            try:
                for order in state["passes"]:
                    self._set_gradients([None] * len(gradients))
                    self.ddp.module = _StandIn(partial(_zero_losses, self._parameters, order))
                    self.ddp.require_forward_param_sync = False
                    with torch.enable_grad():
                        _backward(self.ddp(torch.zeros(())))
            finally:
                self.ddp.module = module
                self._set_gradients(gradients)
        # False after a forward pass under no_grad: the next one then keeps each rank's buffers.
        self.ddp.require_forward_param_sync = state["syncs_buffers"]

    def _set_gradients(self, gradients: list[Any]) -> None:
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient


class _StandIn(torch.nn.Module):
    def __init__(self, losses: Callable[[], list[torch.Tensor]]) -> None:
        super().__init__()
        self._losses = losses

    def forward(self, _: torch.Tensor) -> list[torch.Tensor]:
        return self._losses()


def _zero_losses(parameters: list[torch.nn.Parameter], order: Pass) -> list[torch.Tensor]:
    """One for each parameter, since they may be on several devices."""
    terms = []
    for index, sparse in reversed(order):  # autograd runs the newest node first
        used: torch.Tensor = parameters[index]
        if sparse:
            first_row = torch.zeros(1, dtype=torch.long, device=used.device)
            used = torch.nn.functional.embedding(first_row, used, sparse=True)
        terms.append(used.sum().real.float() * 0)
    return terms


def _backward(losses: list[torch.Tensor]) -> None:
    with torch.autograd.set_multithreading_enabled(False):  # or each GPU's thread has its own order
        torch.autograd.backward(losses)
