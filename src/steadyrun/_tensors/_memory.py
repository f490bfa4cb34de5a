"""Tensors as raw memory, and the part of a sharded tensor that this rank holds."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from steadyrun import _torch_private
from steadyrun._format import Place, unstorable


class Shard(NamedTuple):
    tensor: torch.Tensor
    offset: list[int]


def is_sharded(tensor: object) -> bool:
    # Importing DTensor takes half a second, and there can be none until somebody has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_lazy(tensor: object) -> bool:
    return isinstance(tensor, (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer))


def whole(tensor: Any) -> Any:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local_part(tensor: Any, place: Place = ("A tensor",)) -> Shard:
    if not is_sharded(tensor):
        return Shard(tensor.detach(), [0] * tensor.ndim)
    if placement := _odd_placement(tensor):
        raise unstorable(
            place,
            f"placed as {placement}",
            "Each rank must hold one block of a tensor: use only Shard and Replicate, with a "
            "tensor of its own for each part of a fused weight.",
        )
    return Shard(tensor.detach().to_local(), _torch_private.shard_offset(tensor))


def _odd_placement(sharded: Any) -> str | None:
    """A placement of a DTensor under which a rank's part may not be one block of its values."""
    from torch.distributed.tensor import Replicate, Shard

    splits = zip(sharded.placements, sharded.device_mesh.shape, strict=True)
    later: list[tuple[int, int]] = []  # the tensor's dimension, and the ranks that split it
    for placement, ranks in reversed(list(splits)):
        if type(placement) is Replicate:
            continue
        if type(placement) is not Shard:
            stride = _torch_private.split_factor(placement)
            # FSDP2 over tensor parallelism strides by the later splits, which leaves one block.
            if not stride or stride != math.prod(n for dim, n in later if dim == placement.dim):
                return repr(placement)
        later.append((placement.dim, ranks))
    return None


def is_raw(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory is its values in row-major order, within our reach."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """The tensor's values in row-major order: its own memory if `is_raw`, else a copy."""
    if not is_raw(tensor):
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    if not tensor.numel():
        return memoryview(bytearray())
    # Not through .numpy(), which would forbid resizing the user's tensor ever after.
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    vars(memory)["owner"] = tensor
    return memoryview(memory).cast("B")


def wait_for_gpus(tensors: Iterable[torch.Tensor]) -> None:
    """Before other threads touch `tensors`: they do not share this one's stream."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(device)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)  # not getattr, which imports submodules
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this torch has no dtype {name!r}")
    return dtype
