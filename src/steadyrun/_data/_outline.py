"""Which of a dataset's attributes have changed since its samples were last looked at.

A script may change its own data as it trains: a transform, or tracked labels. That must not count
as other data. An outline reads no sample and only a part of each attribute, so it never shows by
itself that data is other.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset, SubsetRandomSampler

from steadyrun._data._order import fingerprint_of
from steadyrun._data._parts import CONTAINERS, Parts, attributes_of, held_by
from steadyrun._nested import StateDict
from steadyrun._secrets import hide_known
from steadyrun._tensors import fingerprint

ARRAYS = (np.ndarray, torch.Tensor)
_MOST_VALUES, _MOST_ITEMS, _MOST_ELEMENTS = 1024, 256, 2**16
_MOST_FILES, _FILE_BYTES = 16, 2**16


class Changed(NamedTuple):
    by_script: bool
    otherwise: bool


class Outline:
    def __init__(self, parts: Sequence[object], *, with_files: bool = False) -> None:
        self._parts = parts
        self._first = self.look()
        if with_files:
            values = [value for _, one in self._attributes() for value in self._within(one)]
            self._first["files"] = _files(values)
        self.moved: set[str] = set()

    def state(self) -> StateDict:
        self.moved |= {key for key, now in self.look().items() if self._first.get(key) != now}
        return {"first": self._first, "moved": sorted(self.moved)}

    def since(self, stored: StateDict, after_users_code: bool) -> Changed:
        """The script changed what it was seen to change, and before an epoch perhaps a setting."""
        changed = {key for key, now in self._first.items() if stored["first"].get(key) != now}
        known = set(stored["moved"])
        if after_users_code:
            data = (*ARRAYS, *CONTAINERS)
            known |= {key for key, value in self._attributes() if not isinstance(value, data)}
        return Changed(bool(changed & known), bool(changed - known))

    def has_newly_moved(self, stored: StateDict) -> bool:
        """Whether an attribute has changed that had not when `stored` was taken."""
        then, moved = stored["first"], stored["moved"]
        return any(
            then.get(key, now) != now for key, now in self.look().items() if key not in moved
        )

    def look(self) -> dict[str, str]:
        values = hide_known({key: list(self._within(value)) for key, value in self._attributes()})
        return {key: fingerprint(found) for key, found in values.items()}

    def _attributes(self) -> Iterator[tuple[str, object]]:
        for index, part in enumerate(self._parts[:_MOST_ITEMS]):
            attributes = attributes_of(part) or {"": part}
            yield from ((f"{index}.{name}", value) for name, value in attributes.items())

    def _within(self, root: object) -> Iterator[object]:
        """Plain values from all over it, the nearest first."""
        pending: deque[Any] = deque([root])
        seen = set(map(id, self._parts)) - {id(root)}
        for _ in range(_MOST_VALUES):
            if not pending:
                return
            kind = type(value := pending.popleft())
            if issubclass(kind, (int, float, str, os.PathLike, np.generic)):
                yield value
            elif kind is range:
                yield repr(value)
            elif issubclass(kind, ARRAYS):
                yield _thinned(value)
            elif id(value) not in seen:
                seen.add(id(value))
                held = value if kind in (list, tuple) else held_by(value)
                is_code = issubclass(kind, type) or kind.__name__ == "function"
                yield f"{(value if is_code else kind).__qualname__} {len(held)}"
                pending += held[:: len(held) // _MOST_ITEMS + 1]


def split_of(parts: Parts) -> str:
    """A hash of the indices that pick out some of the samples."""
    subsets = (Subset, SubsetRandomSampler)
    found = [vars(p).get("indices", ()) for p in parts.readers() if issubclass(type(p), subsets)]
    samplers = (loader.sampler for loader in parts.loaders())
    found += [sampler for sampler in samplers if isinstance(sampler, (list, range, *ARRAYS))]
    return fingerprint([fingerprint_of(i.tolist() if isinstance(i, ARRAYS) else i) for i in found])


def _thinned(array: Any) -> object:
    is_tensor = isinstance(array, torch.Tensor)
    is_plain = not is_tensor or (array.layout == torch.strided and not array.is_nested)
    if isinstance(array, np.memmap) or not is_plain or torch.nn.parameter.is_lazy(array):
        return None
    if not is_tensor and array.dtype.hasobject:
        return len(array.flat)
    for axis in range(array.ndim):
        step = (array.numel() if is_tensor else array.size) // _MOST_ELEMENTS + 1
        array = array[(slice(None),) * axis + (slice(None, None, step),)]
    return array


def _files(values: list[object]) -> str:
    """The size and the first bytes of the files that some of `values` name."""
    seen: list[object] = []
    for name in (os.fsdecode(one) for one in values if isinstance(one, (str, os.PathLike))):
        with suppress(OSError, ValueError):
            if os.path.isdir(name) and name != os.curdir:
                with os.scandir(name) as entries:
                    paths = sorted(entry.path for entry in entries)[:_MOST_FILES]
            else:
                paths = [name]
            for path in filter(os.path.isfile, paths):
                seen.append(os.path.getsize(path))
                if len(seen) < 2 * _MOST_FILES:
                    with open(path, "rb") as file:
                        seen.append(fingerprint(file.read(_FILE_BYTES)))
    return fingerprint(seen)
