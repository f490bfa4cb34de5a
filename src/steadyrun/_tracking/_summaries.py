"""Short stand-ins for values, which tell in another process whether one is still the same."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from steadyrun import _torch_private
from steadyrun._changes import UNSET
from steadyrun._format import digest
from steadyrun._tensors import (
    fingerprint,
    is_lazy,
    is_sharded,
    raw_bytes,
    take_snapshot,
    wait_for_gpus,
)
from steadyrun._threads import in_threads
from steadyrun._tracking._trees import children
from steadyrun.errors import StateError

K = TypeVar("K")

SCALARS = {bool, int, float, str, type(None)}
ARRAYS = (torch.Tensor, np.ndarray)
_SHOWN = 200  # characters; a longer value is noted by the hash of all of it


def summary(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in SCALARS or value is UNSET:
        return value
    if is_sharded(value) or is_lazy(value):
        return None  # a shard's bytes depend on the process count, and a lazy tensor has none
    if isinstance(value, ARRAYS):
        is_one = type(value) in (*ARRAYS, torch.nn.Parameter) and set(value.shape) <= {1}
        is_one = is_one and not getattr(value, "is_sparse", False)
        return value.item() if is_one and type(value.item()) in SCALARS else content_hash(value)
    if type(value) in (list, tuple) and set(map(type, value)) <= SCALARS:
        text = repr(list(value))
        return value[:] if len(text) <= _SHOWN else _hash(text.encode())
    is_atom = not (children(value) or isinstance(value, (set, frozenset)))
    if is_atom and len(text := repr(value)) <= _SHOWN:
        return text
    return _hash(fingerprint(value).encode())


def is_plain(value: Any) -> bool:
    """Whether it is free of tensors and arrays."""
    if type(value) in (list, tuple, deque) and set(map(type, value)) <= SCALARS:
        return True
    return not isinstance(value, ARRAYS) and all(is_plain(item) for _, item in children(value))


def can_store(value: object) -> bool:
    try:
        take_snapshot({"": value})
    except StateError:
        return False
    return True


def content_hashes(tensors: Mapping[K, torch.Tensor]) -> dict[K, str]:
    wait_for_gpus(tensors.values())
    return dict(zip(tensors, in_threads(content_hash, list(tensors.values())), strict=True))


def content_hash(array: Any) -> str:
    """Of every byte that this rank holds."""
    if isinstance(array, np.ndarray):
        return _hash(array.tobytes())
    if is_lazy(array) or array.is_meta:
        return "no values"
    if parts := _torch_private.inner_tensors(array):
        return _hash(" ".join(map(content_hash, parts)).encode())
    tensor = array.detach()
    is_ordinary = type(tensor) is torch.Tensor and (tensor.data_ptr() or not tensor.numel())
    return _hash(raw_bytes(tensor) if is_ordinary else fingerprint(tensor).encode())


def _hash(data: bytes | memoryview) -> str:
    return f"hash {digest(data)[:12]}"
