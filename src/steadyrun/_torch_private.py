"""Every use of torch's private API. `tests/test_torch_private.py` fails when one changes."""

import sys
from typing import Any

import torch


def shard_offset(sharded: Any) -> list[int]:
    """Where this rank's part of a DTensor begins within the whole."""
    (chunk,) = sharded.__create_chunk_list__()
    return list(chunk.offsets) or [0] * sharded.ndim


def sparse_parts(tensor: Any) -> tuple[Any, Any]:
    """A sparse tensor's indices and values. The public way coalesces, which reorders later sums."""
    return tensor._indices(), tensor._values()


def foreach_lerp(tensors: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    """`tensor.lerp_(end, weight)` for each pair, in a few fused kernels."""
    torch._foreach_lerp_(tensors, ends, weight)


def foreach_copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """`target.copy_(source)` for each pair, in a few fused kernels. It converts the dtype."""
    torch._foreach_copy_(targets, sources)


def compiled_graphs() -> int:
    """How many graphs `torch.compile` has made in this process."""
    utils = sys.modules.get("torch._dynamo.utils")  # slow to import, and there once it has
    return 0 if utils is None else int(utils.counters["stats"]["unique_graphs"])


def version(tensor: torch.Tensor) -> int:
    """A count that rises with each change in place."""
    return tensor._version
