"""Norms and sums over sharded tensors, with the bits that one plain process would get.

DTensor reduces each shard and then combines the ranks' results, so the sharding shows in the last
bits, as in those of torch's `clip_grad_norm_` under FSDP2. Here one tensor at a time is gathered.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from steadyrun import _torch_private


def whole_reductions() -> AbstractContextManager[None]:
    aten = torch.ops.aten
    sums = aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim
    handlers = dict.fromkeys((*sums, aten.linalg_vector_norm.default, aten.dot.default), _gathered)
    return _torch_private.dtensor_handlers(handlers | {_torch_private.foreach_norm_op(): _each})


def _gathered(
    op: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    from torch.distributed.tensor import DTensor, Replicate

    meshes = [one.device_mesh for one in args if isinstance(one, DTensor)]
    with torch.no_grad():  # autograd has seen the operation already
        whole = [one.full_tensor() if isinstance(one, DTensor) else one for one in args]
        result = op(*whole, **kwargs)
        if not meshes:
            return result
        return DTensor.from_local(result, meshes[0], meshes[0].ndim * [Replicate()])


def _each(op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, object]) -> list[object]:
    def on_one(tensor: torch.Tensor) -> object:
        return op([tensor], *args[1:], **kwargs)[0]

    return [_gathered(on_one, (tensor,), {}) for tensor in args[0]]
