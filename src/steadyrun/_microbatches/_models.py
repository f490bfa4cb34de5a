"""The models of a step: their parameters, and the wrappers that would sum gradients their way."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from steadyrun import _torch_private


@dataclass(frozen=True)
class Trained:
    """What a run tracks, as far as a backward pass can reach it."""

    modules: list[nn.Module] = field(default_factory=list)
    tensors: list[torch.Tensor] = field(default_factory=list)  # such as those of the optimizers
    others: dict[str, Any] = field(default_factory=dict)  # all tracked objects, by name
    capture: Callable[[str], Any] = lambda name: None  # the state of one of them


class Models:
    def __init__(self, modules: Iterable[nn.Module], tensors: Iterable[torch.Tensor]) -> None:
        self.layers = list(dict.fromkeys(layer for one in modules for layer in one.modules()))
        self.ddp = [one for one in self.layers if isinstance(one, DistributedDataParallel)]
        self.fsdp = [group for one in self.layers for group in _torch_private.fsdp_groups(one)]
        # Each sharded parameter, with FSDP2's own record of it.
        self.sharded = {p.sharded_param: p for group in self.fsdp for p in group.fsdp_params}
        gathered = set(map(_torch_private.gathered_parameter, self.sharded.values()))
        own = (p for layer in self.layers for p in _torch_private.own_parameters(layer))
        found = (p for p in (*self.sharded, *own, *tensors) if p is not None and p not in gathered)
        self.parameters: list[torch.Tensor] = list(dict.fromkeys(found))

    def take_gradient(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """This rank's whole gradient, which the parameter then no longer has."""
        if parameter in self.sharded:
            return _torch_private.take_gathered_gradient(self.sharded[parameter])
        gradient, parameter.grad = parameter.grad, None
        return gradient

    @contextmanager
    def without_sync(self) -> Iterator[None]:
        with ExitStack() as held:
            for wrapper in self.ddp:
                held.enter_context(wrapper.no_sync())
                wrapper.require_forward_param_sync = False  # the buffers are alike already
            for group in self.fsdp:
                held.callback(setattr, group, "reduce_grads", group.reduce_grads)
                group.reduce_grads = False
            yield
