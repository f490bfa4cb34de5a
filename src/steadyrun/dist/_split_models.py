"""Finds models of which each rank computes only a part, so that the ranks need the same batch."""

import gc
import sys
from collections.abc import Iterable

import torch
from torch import nn

from steadyrun import _torch_private
from steadyrun._collector import instances_of


def split_parameters(known: Iterable[nn.Module] = ()) -> dict[torch.Tensor, str]:
    """This process's parameters under tensor or pipeline parallelism, and which of the two.

    It searches all live objects, since nothing leads from a module to its pipeline stage, or from
    a function to its model. `gc.freeze` would hide them, so pass any modules that are `known`.
    """
    tensors = sys.modules.get("torch.distributed.tensor")
    if tensors is None:  # both kinds import it
        return {}
    found: dict[torch.Tensor, str] = {}
    kinds = (nn.Module, *_torch_private.pipeline_stage_types())
    inner = (module for outer in known for module in outer.modules())
    for obj in instances_of(*kinds, known=inner):
        if not isinstance(obj, nn.Module):
            found |= dict.fromkeys(_torch_private.staged_parameters(obj), "pipeline parallelism")
            continue
        for parameter in _torch_private.own_parameters(obj):
            if isinstance(parameter, tensors.DTensor):
                splits = zip(parameter.placements, parameter.device_mesh.shape, strict=True)
                ranks = [count for placement, count in splits if not placement.is_replicate()]
                # FSDP2's own split comes first, and it gathers that before it computes.
                if any(count > 1 for count in ranks[_torch_private.is_under_fsdp(obj) :]):
                    found[parameter] = "tensor parallelism"
    return found
