"""A hash of a batch's values, which is the same in another process."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from steadyrun._tensors import raw_bytes


def fingerprint(batch: Any) -> str:
    hasher = xxhash.xxh3_64()
    for data in _contents(batch, depth=8):
        hasher.update(data)
    return hasher.hexdigest()


def _contents(value: Any, depth: int) -> Iterator[bytes | memoryview]:
    """Objects of other kinds are passed over: their `repr` may hold an address."""
    if type(value) is torch.Tensor:
        is_odd = value.is_nested or value.is_quantized or value.is_meta
        if value.layout == torch.strided and not is_odd:
            yield raw_bytes(value.detach())
    elif isinstance(value, (np.ndarray, np.generic)):
        if value.dtype.kind in "biufU":
            yield value.tobytes()
    elif type(value) in (int, float, str, bytes):
        yield repr(value).encode()
    elif depth and isinstance(value, (Mapping, list, tuple)):
        # By key, since a dict that was built from a set has another order in each process.
        items = map(value.get, sorted(value, key=str)) if isinstance(value, Mapping) else value
        for item in items:
            yield from _contents(item, depth - 1)
