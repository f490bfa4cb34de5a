"""Which of an object's attributes training has changed, and how one gets its stored value back."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from enum import Enum
from random import SystemRandom
from typing import Any

import numpy as np
import torch

from steadyrun._changes import UNSET
from steadyrun._data import GENERATORS, Copy, get_state, is_small
from steadyrun._nested import StateDict
from steadyrun._tensors import fingerprint
from steadyrun._tracking._containers import refill
from steadyrun._tracking._summaries import SCALARS, can_store, summary
from steadyrun._tracking._trees import children

_ATOMS = (bytes, complex, range, np.generic, Enum, torch.dtype, torch.device)
_MUTABLE = (list, dict, deque, set, np.ndarray, torch.Tensor)
_ROOM = 2**10  # items, or some 60 kB of an array


class Marked:
    """Named values, and what each was like when they were marked."""

    def __init__(self, values: StateDict) -> None:
        self.values = values
        self._marks = {key: _mark(value, []) for key, value in values.items()}
        mutable = ((key, value) for key, value in values.items() if isinstance(value, _MUTABLE))
        self._copies = {key: Copy(value) for key, value in mutable if is_small(value, _ROOM)}

    def original(self, key: str) -> object:
        """The marked object. If it is small, what has changed within it is undone too."""
        value, copy = self.values[key], self._copies.get(key)
        return value if copy is None or copy.matches(value) else copy.into(value)

    def changes(self, values: StateDict) -> Iterator[tuple[str, object, bool]]:
        """Those of `values` that are otherwise now, each with whether a checkpoint can hold it."""
        for key, value in values.items():
            if type(value) in SCALARS and value is self.values.get(key, UNSET):
                continue
            opaque: list[object] = []
            if _mark(value, opaque) != self._marks.get(key, UNSET):
                yield key, value, not opaque and can_store(value)

    def start(self, key: str) -> object:
        """A summary of a number or a tensor as it was."""
        mark = self._marks.get(key)
        return summary(mark[-1]) if isinstance(mark, tuple) else None


def _mark(value: Any, opaque: list[object], depth: int = 0) -> object:
    """Equal only while the value is the same. What we do not look into is added to `opaque`."""
    kind = type(value)
    if kind in SCALARS or isinstance(value, _ATOMS):
        return kind, value
    if kind is torch.Tensor or (kind is np.ndarray and not value.dtype.hasobject):
        return value.dtype, value.shape, fingerprint(value, shapeless=True)
    if isinstance(value, (set, frozenset)):
        return frozenset(value)
    if isinstance(value, (dict, list, tuple, deque)) and depth < 100:  # it may contain itself
        return [(key, _mark(item, opaque, depth + 1)) for key, item in children(value)]
    if isinstance(value, GENERATORS) and kind is not SystemRandom and not depth:
        return [_mark(get_state(value), opaque, 1)]
    opaque.append(value)
    return id(value)


def put_back(live: object, value: object) -> Any:
    if not (torch.is_tensor(live) and torch.is_tensor(value)):
        return refill(value, [(value, live)])
    if (live.shape, live.dtype) == (value.shape, value.dtype) and 0 not in live.stride():
        live.detach().copy_(value)
    elif fingerprint(live) != fingerprint(value):  # training gave it other `.data`
        live.data = value.to(live.device)
    return live
