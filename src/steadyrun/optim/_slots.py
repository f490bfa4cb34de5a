"""The tensors of a model, each paired with the copy that an EMA keeps of it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from steadyrun._tensors import is_sharded
from steadyrun.checkpoint import cleaner
from steadyrun.errors import UsageError


@dataclass
class Slot:
    """One tensor of the model, and our copy of it."""

    name: str
    module: nn.Module
    attribute: str
    averaged: bool
    kept: Tensor
    has_infinities: bool  # in this rank's part, as in an attention mask

    def pair(self) -> tuple[Tensor, Tensor]:
        """This rank's part of our copy and of the live tensor, which may have been replaced."""
        live = getattr(self.module, self.attribute)
        if not self.averaged and (live.shape, live.dtype) != (self.kept.shape, self.kept.dtype):
            self.kept = live.detach().clone()
        if live.shape != self.kept.shape or is_sharded(live) != is_sharded(self.kept):
            raise UsageError(
                f"{self.name} was resized or sharded after its EMA was made. Make the EMA once "
                "the model is complete, after fully_shard."
            )
        if live.device != self.kept.device:
            self.kept = self.kept.to(live.device)
        return _local(self.kept), _local(live)


def find_slots(model: nn.Module) -> dict[str, Slot | None]:
    """A slot for each clean key of the state dict; tied keys share one, extra state has none."""
    state = model.state_dict(keep_vars=True)
    homes = {
        id(tensor): (module, attribute)
        for module in model.modules()
        for attribute, tensor in (
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
        )
    }
    clean = cleaner(model)
    slots: dict[int, Slot] = {}
    for key, value in state.items():
        if id(value) in slots or id(value) not in homes:
            continue
        if nn.parameter.is_lazy(value) or value.is_meta:
            raise ValueError(f"{clean(key)} has no values yet. Initialise it before the EMA.")
        averaged = isinstance(value, nn.Parameter) and (
            value.is_floating_point() or value.is_complex()
        )
        dtype = torch.float32 if averaged and value.element_size() < 4 else value.dtype
        kept = value.detach().to(dtype, copy=True)
        has_infinities = averaged and bool(_local(kept).isinf().any())
        slots[id(value)] = Slot(clean(key), *homes[id(value)], averaged, kept, has_infinities)
    return {clean(key): slots.get(id(value)) for key, value in state.items()}


def _local(tensor: Any) -> Tensor:
    local: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return local
