"""The values of the NumPy arrays and tensors that `yaml.dump` stored as bytes."""

from __future__ import annotations

import io
import math
import pickletools
from typing import Any

import numpy as np

from steadyrun.config._limits import MAX_VALUES

_STORAGES = {"Bool": "?", "Byte": "u1", "Char": "i1", "Short": "i2", "Int": "i4", "Long": "i8"}
_STORAGES |= {"Half": "f2", "BFloat16": "u2", "Float": "f4", "Double": "f8"}


def read_array(shape: list[int], dtype: str, by_columns: bool, data: bytes | list[Any]) -> object:
    _check_size(shape)
    if np.dtype(dtype).kind not in "biufUO":
        raise ValueError(f"{dtype} has no plain form")
    if isinstance(data, list):  # of objects, which NumPy always lists by rows
        return np.fromiter(data, object).reshape(shape).tolist()
    return np.frombuffer(data, dtype).reshape(shape, order="F" if by_columns else "C").tolist()


def read_tensor(storage: bytes, offset: int, shape: list[int], strides: list[int]) -> object:
    """`storage` is five pickles, which are only scanned, and then a count and the numbers."""
    _check_size(shape)
    stream = io.BytesIO(storage)
    words = [str(word) for _ in range(5) for _, word, _ in pickletools.genops(stream)]
    [kind] = [kind for kind in _STORAGES if f"torch {kind}Storage" in words]
    values = np.frombuffer(stream.read()[8:], f"<{_STORAGES[kind]}")
    if kind == "BFloat16":  # the upper half of a float
        values = (values.astype("<u4") << 16).view("<f4")
    places = sum(index * step for index, step in zip(np.indices(shape), strides, strict=True))
    return values[offset + places].tolist()


def _check_size(shape: list[int]) -> None:
    if math.prod(max(length, 1) for length in shape) > MAX_VALUES:
        raise ValueError("too many values")
