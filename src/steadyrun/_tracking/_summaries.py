"""Short stand-ins for values, which tell in another process whether one is still the same."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np
import torch

from steadyrun._changes import UNSET
from steadyrun._tensors import (
    fingerprint,
    is_lazy,
    is_sharded,
    take_snapshot,
)
from steadyrun._tracking._trees import children
from steadyrun.errors import StateError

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
        is_one = is_one and type(value.item()) in SCALARS
        return value.item() if is_one else fingerprint(value, shapeless=True)
    if type(value) in (list, tuple) and set(map(type, value)) <= SCALARS:
        text = repr(list(value))
        return value[:] if len(text) <= _SHOWN else fingerprint(text)
    is_atom = not (children(value) or isinstance(value, (set, frozenset)))
    if is_atom and len(text := repr(value)) <= _SHOWN:
        return text
    return fingerprint([value])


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
