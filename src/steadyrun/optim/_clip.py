"""Gradient clipping whose norm has the same bits however the gradients are sharded."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from steadyrun._numbers import real_number
from steadyrun._tensors import is_sharded, local_part

if TYPE_CHECKING:
    Groups = tuple[dist.ProcessGroup, ...]

# Integers add up alike in any order. The largest square is scaled to at most 2**44, so that a run
# of 2**18 of them fits in 63 bits.
_VALUE_BITS, _RUN = 22, 2**18
_SLAB = 2**22  # values at a time, which bounds the extra memory


@torch.no_grad()
def clip_grad_norm_(
    parameters: nn.Module | torch.Tensor | Iterable[torch.Tensor], max_norm: float
) -> torch.Tensor:
    """Scale the gradients down to a joint 2-norm of `max_norm`, and return the norm they had.

    It does what `torch.nn.utils.clip_grad_norm_` does, but the result does not depend on the
    process count, the thread count or the sharding. It waits for the device. With sharded
    parameters, all ranks must call it.

    >>> model = nn.Linear(2, 1, bias=False)
    >>> model(torch.tensor([3.0, 4.0])).backward()
    >>> clip_grad_norm_(model, 1.0), model.weight.grad
    (tensor(5.), tensor([[0.6000, 0.8000]]))
    """
    limit = real_number("max_norm", max_norm, 0) if max_norm != math.inf else math.inf
    if isinstance(parameters, nn.Module):
        parameters = parameters.parameters()
    each = [parameters] if isinstance(parameters, torch.Tensor) else parameters
    gradients = [p.grad for p in dict.fromkeys(each) if p.grad is not None]
    norm = _norm(gradients)
    if not (factor := limit / (norm + 1e-6)) >= 1:  # also if it is NaN, as in torch
        for gradient in gradients:
            local_part(gradient).mul_(factor)
    return torch.tensor(norm, device=gradients[0].device if gradients else None)


def _norm(gradients: list[torch.Tensor]) -> float:
    by_groups: dict[tuple[Groups, torch.device], list[torch.Tensor]] = defaultdict(list)
    for gradient in gradients:
        groups, values = _own_values(gradient)
        by_groups[groups, values.device].extend(values.split(_SLAB) if values.numel() else ())

    largest = 0.0
    for (groups, device), slabs in by_groups.items():
        ends = [end.float() for slab in slabs for end in torch.aminmax(slab)]
        most = torch.stack([*ends, torch.zeros((), dtype=torch.float32, device=device)]).abs().max()
        flags = torch.stack([most.nan_to_num(0, math.inf), most.isnan().float()])
        most, is_nan = _reduced(flags, groups, dist.ReduceOp.MAX)
        largest = math.nan if is_nan or math.isnan(largest) else max(largest, most)
    if not largest or not math.isfinite(largest):
        return largest

    shift, total = _VALUE_BITS - max(math.frexp(largest)[1], -100), 0
    for (groups, device), slabs in by_groups.items():
        none = torch.zeros(1, dtype=torch.int64, device=device)
        sums = torch.cat([none, *(one for slab in slabs for one in _sums_of_squares(slab, shift))])
        halves = torch.stack([(sums >> 31).sum(), (sums & (2**31 - 1)).sum()])
        high, low = _reduced(halves, groups, dist.ReduceOp.SUM)
        total += (high << 31) + low
    return math.ldexp(math.sqrt(total), -shift)


def _own_values(gradient: Any) -> tuple[Groups, torch.Tensor]:
    """The process groups that hold the other values, and this rank's, flat."""
    groups: Groups = ()
    if is_sharded(gradient):
        from torch.distributed.tensor import Replicate

        mesh = gradient.device_mesh
        placements = [Replicate() if one.is_partial() else one for one in gradient.placements]
        if placements != list(gradient.placements):
            gradient = gradient.redistribute(mesh, placements)
        dims = (dim for dim, one in enumerate(placements) if not one.is_replicate())
        groups = tuple(map(mesh.get_group, dims))
    values = gradient.coalesce().values() if gradient.is_sparse else local_part(gradient)
    return groups, (torch.view_as_real(values) if values.is_complex() else values).reshape(-1)


def _sums_of_squares(slab: torch.Tensor, shift: int) -> tuple[torch.Tensor, torch.Tensor]:
    squares = (slab.float() * 2.0**shift).square_().round_().long()
    whole = len(squares) - len(squares) % _RUN
    return squares[:whole].view(-1, _RUN).sum(1), squares[whole:].sum(0, keepdim=True)


def _reduced(values: torch.Tensor, groups: Groups, op: object) -> list[Any]:
    for group in groups:
        dist.all_reduce(values, op, group)
    return values.tolist()
