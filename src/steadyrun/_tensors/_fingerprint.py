"""Short texts that are equal when values have the same bits, in whichever process."""

from __future__ import annotations

import dataclasses
import enum
from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from steadyrun import _torch_private
from steadyrun._format import digest
from steadyrun._tensors._memory import is_lazy, local_part, raw_bytes

_DEEPEST = 12
_GLANCE_ITEMS, _GLANCE_VALUES, _GLANCE_DEPTH = 8, 4096, 3
_LONGEST_TEXT = 40
_LISTS = (list, tuple, deque)


def fingerprint(value: object, *, glance: bool = False, shapeless: bool = False) -> str:
    """A single number as it is written, and a hash of anything larger.

    Of a sharded tensor it reads this rank's part. The order of a set or a dict does not count,
    since it may differ between processes. A `glance` reads only a little of each part, so that
    even a dataset costs next to nothing: it can show a change, and never that there was none.
    A `shapeless` one of a tensor or an array leaves out its shape and dtype.
    """
    if shapeless and isinstance(value, (torch.Tensor, np.ndarray)):
        return _bytes(value) if isinstance(value, torch.Tensor) else _hash(value.tobytes())
    return _digest(value, _GLANCE_DEPTH if glance else _DEEPEST, glance)


def _digest(value: object, depth: int, glance: bool) -> str:
    if isinstance(value, torch.Tensor):
        return _tensor(value, glance)
    if isinstance(value, (np.ndarray, np.generic)):
        array = np.asarray(value)
        if array.ndim == 0 and array.dtype.kind in "biufc":
            return str(array.item())
        part = array.flat[:_GLANCE_VALUES] if glance else array
        if array.dtype.hasobject:
            return _digest(part.tolist(), depth, glance)
        return _hash(f"{array.dtype}{array.shape}{_hash(part.tobytes())}")
    if isinstance(value, (bytes, bytearray)):
        return _hash(f"{len(value)}{_hash(value[:_GLANCE_VALUES] if glance else value)}")
    if isinstance(value, str):
        text = value[:_GLANCE_VALUES] if glance else value
        return repr(text) if len(text) <= _LONGEST_TEXT else _hash(ascii(text))
    if isinstance(value, int) and value.bit_length() > 64:
        return _hash(hex(value))
    if value is None or isinstance(value, (int, float, complex, enum.Enum)):
        return repr(value)
    items = _items(value, glance) if depth else None
    if items is None:
        return _hash(type(value).__qualname__)
    digests = [_digest(item, depth - 1, glance) for item in items]
    if isinstance(value, dict if glance else Mapping):
        digests[1:] = sorted(map(":".join, zip(digests[1::2], digests[2::2], strict=True)))
    return _hash(",".join(sorted(digests) if isinstance(value, (set, frozenset)) else digests))


def _items(value: object, glance: bool) -> list[Any] | None:
    """What a container or an object holds. A glance calls none of the user's code."""
    most = _GLANCE_ITEMS if glance else None
    if isinstance(value, dict if glance else Mapping):
        return [len(value), *(part for pair in islice(value.items(), most) for part in pair)]
    if isinstance(value, _LISTS):
        return [len(value), *islice(reversed(value), most)]
    if isinstance(value, (set, frozenset)):
        return [len(value)] if glance else list(value)
    if glance or callable(value):
        return None
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if type(value).__module__.partition(".")[0] in ("datetime", "decimal", "fractions", "pathlib"):
        return [str(value)]
    return list(vars(value).values()) if hasattr(value, "__dict__") else None


def _tensor(tensor: torch.Tensor, glance: bool) -> str:
    if is_lazy(tensor) or tensor.is_meta:
        return _hash("no values yet")
    tensor = local_part(tensor)
    if tensor.is_nested:
        return _digest(tensor.unbind(), 1, glance)
    form = f"{tensor.dtype}{tuple(tensor.shape)}"
    if tensor.layout != torch.strided or tensor.is_quantized or not _has_memory(tensor):
        return _hash(form if glance and not tensor.is_sparse else form + _bytes(tensor))
    if tensor.ndim == 0:
        return repr(tensor.item())
    if glance:
        while tensor.ndim > 1 and tensor.numel() > _GLANCE_VALUES * len(tensor):
            tensor = tensor[0]
        if tensor.numel() > _GLANCE_VALUES:
            tensor = tensor[: _GLANCE_VALUES * len(tensor) // tensor.numel()]
    return _hash(form + _bytes(tensor))


def _bytes(tensor: torch.Tensor) -> str:
    """Stored runs hold these values, so they must not change."""
    if is_lazy(tensor) or tensor.is_meta:
        return "no values"
    if parts := _torch_private.inner_tensors(tensor):
        return _hash(" ".join(map(_bytes, parts)))
    if tensor.is_nested:
        return _digest(tensor.unbind(), 1, glance=False)
    return _hash(raw_bytes(tensor.detach()) if _has_memory(tensor) else b"")


def _has_memory(tensor: torch.Tensor) -> bool:
    """Not so for a wrapper subclass, or a parameter that FSDP has freed."""
    try:
        return bool(tensor.untyped_storage().data_ptr())
    except RuntimeError:
        return False


def _hash(data: str | bytes | bytearray | memoryview) -> str:
    raw = data.encode(errors="backslashreplace") if isinstance(data, str) else memoryview(data)
    return f"hash {digest(raw)[:12]}"
