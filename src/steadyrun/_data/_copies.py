"""Copies of a loader's values, which may be lists of millions: cheap to take and to compare."""

from __future__ import annotations

import copy
import json
from collections import deque
from functools import cached_property
from typing import Any

import numpy as np
import torch

from steadyrun._format import Decoder, Encoder, Json, Place
from steadyrun._nested import StateDict, same
from steadyrun._secrets import hide
from steadyrun.errors import StateError

_ARRAYS = (np.ndarray, torch.Tensor)
_MUTABLE = (list, dict, deque, set, *_ARRAYS)
_LARGEST = 2**28  # bytes; a larger array is data, not an order
_DEPTH = 4


class Copy:
    def __init__(self, value: object, *, is_state: bool = False) -> None:
        """The state of a generator, or a `state_dict`, is stored as any tracked state is."""
        self._value = copy.deepcopy(value) if is_state else _copied(value, _DEPTH)
        self._is_state = is_state

    def matches(self, value: object) -> bool:
        try:
            return same(self._value, value, exact=True, ordered=True)
        except (ValueError, RuntimeError, TypeError):  # == met arrays inside other objects
            return False

    def equals(self, other: Copy) -> bool:
        return self is other or self.matches(other._value)

    def into(self, live: object) -> Any:
        """The value, written into `live` where it fits, so that other names for that still hold."""
        return _merged(live, Copy(self._value, is_state=self._is_state)._value)

    @cached_property
    def packed(self) -> StateDict | None:
        """One array, since a long list would swell the manifest. None if it cannot be stored."""
        value = self._value
        if self._is_state or type(value) in (bool, int, float, type(None)):
            return {"value": value}
        if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative:
            return {"array": value}
        if type(value) is torch.Tensor and value.device.type == "cpu":
            return {"array": value}
        try:
            text = json.dumps(_Encoder().encode(value))
        except StateError:
            return None
        if '"' in text and hide(text) != text:  # such as a list of signed URLs
            return None
        return {"json": np.frombuffer(bytearray(text, "ascii"), np.uint8)}

    @classmethod
    def unpack(cls, packed: StateDict) -> Copy:
        if "value" in packed:
            return cls(packed["value"], is_state=True)
        if "array" in packed:
            return cls(packed["array"])
        return cls(_Decoder().decode(json.loads(packed["json"].tobytes())))


class _Encoder(Encoder):
    def encode(self, value: object, place: Place = ()) -> Json:
        is_plain = type(value) is list and set(map(type, value)) <= {int, str}
        return value if is_plain else super().encode(value, place)

    def encode_other(self, value: object, place: Place) -> Json:
        if type(value) is torch.Tensor:
            kind = {"dtype": str(value.dtype).removeprefix("torch."), "device": str(value.device)}
        elif isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufU":
            kind = {"dtype": value.dtype.str}
        else:
            return super().encode_other(value, place)
        items = self.encode(value.flatten().tolist(), place)
        return {"$": "array", **kind, "shape": list(value.shape), "items": items}


class _Decoder(Decoder):
    def decode_other(self, node: Json, place: Place) -> object:
        items = self.decode(node["items"], place)
        if "device" not in node:
            return np.array(items, node["dtype"]).reshape(node["shape"])[()]
        dtype = vars(torch)[node["dtype"]]
        return torch.tensor(items, dtype=dtype, device=node["device"]).reshape(node["shape"])


def is_small(value: object, room: int = 2**18) -> bool:
    """Whether it is an order or a mixture by its size, and not the data itself."""
    level = [value]
    for _ in range(_DEPTH + 1):
        holders = [item for item in level if isinstance(item, (*_MUTABLE, tuple))]
        room -= sum(64 + v.nbytes // 64 if isinstance(v, _ARRAYS) else len(v) for v in holders)
        if room < 0:
            return False
        items = (v.values() if isinstance(v, dict) else v for v in holders)
        level = [item for v in items if not isinstance(v, _ARRAYS) for item in v]
    return True


def _is_nested(value: Any) -> bool:
    return type(value) in (list, tuple) and any(
        issubclass(kind, _MUTABLE) for kind in set(map(type, value))
    )


def _copied(value: Any, depth: int) -> object:
    if type(value) is np.ndarray and value.nbytes <= _LARGEST:
        return value.copy()
    if type(value) is torch.Tensor and value.layout == torch.strided and value.nbytes <= _LARGEST:
        return value.detach().clone()
    if not depth or type(value).__module__ not in ("builtins", "collections"):
        return value
    if _is_nested(value):
        return type(value)(_copied(item, depth - 1) for item in value)
    result: Any = copy.copy(value) if isinstance(value, _MUTABLE) else value
    if isinstance(value, dict):
        for key, item in value.items():
            if isinstance(item, _MUTABLE):
                result[key] = _copied(item, depth - 1)
    return result


def _merged(live: Any, new: Any) -> object:
    if type(live) is not type(new) or not isinstance(live, _MUTABLE):
        return new
    if isinstance(live, _ARRAYS):
        if (live.shape, live.dtype) != (new.shape, new.dtype):
            return new
        (live.detach() if isinstance(live, torch.Tensor) else live)[...] = new
        return live
    if isinstance(live, dict):
        new = {key: _merged(live.get(key), item) for key, item in new.items()}
    elif _is_nested(live) and len(set(map(id, live))) == len(live):
        new[: len(live)] = list(map(_merged, live, new))
    live.clear()
    (live.update if isinstance(live, (dict, set)) else live.extend)(new)
    return live
