"""What the loop changes in a stream between two reads, such as a mixture's weights.

A replay runs no loop, so it makes the same changes itself, before the same batches.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from steadyrun import _torch_private
from steadyrun._data._attributes import Attributes
from steadyrun._data._copies import Copy

_SHORT = 64  # items; a longer container is watched for changes in place only if it is tracked


class Edits:
    def __init__(self, attributes: Attributes, holds: Callable[[object], bool]) -> None:
        self._attributes, self._holds = attributes, holds
        self._before: dict[int, bytes] = {}  # as JSON, by the number of the next batch
        self._places: list[tuple[str, dict[str, object], str]] = []
        self._owners: list[dict[str, object]] = []
        self._names: list[str] = []
        self._values: list[object] = []
        self._mutable: list[tuple[int, Callable[[Any], object]]] = []
        self._contents: list[object] = []

    def clear(self) -> None:
        self._before = {}

    def state(self) -> NDArray[np.uint8] | None:
        """One array, since there may be an edit for each step."""
        lines = b"\n".join(b"%d %s" % entry for entry in self._before.items())
        return np.frombuffer(bytearray(lines), np.uint8) if lines else None

    def load(self, state: NDArray[np.uint8] | None) -> None:
        lines = () if state is None else state.tobytes().split(b"\n")
        self._before = {int(n): text for n, text in (line.split(b" ", 1) for line in lines)}

    def watch(self) -> bool:
        """A pass begins. False if there is nothing that could change."""
        self._places = self._attributes.of_streams()
        self._owners = [owner for _, owner, _ in self._places]
        self._names = [name for _, _, name in self._places]
        self._mutable = [
            (index, _CONTENTS[type(value)])
            for index, value in enumerate(self._live())
            if type(value) in _CONTENTS and (_size(value) <= _SHORT or self._holds(value))
        ]
        self.after_read()
        return bool(self._places)

    def after_read(self) -> None:
        self._values = values = self._live()
        if self._mutable:
            self._contents = [contents(values[index]) for index, contents in self._mutable]

    def note(self, number: int) -> None:
        """This runs in each step, so it compares identities and versions, and not values."""
        live = self._live()
        if not self._mutable and all(map(operator.is_, live, self._values)):
            return
        changed = {i for i, value in enumerate(live) if value is not self._values[i]}
        for (index, contents), before in zip(self._mutable, self._contents, strict=True):
            if index not in changed and _has_changed(contents(live[index]), before):
                changed.add(index)
        if changed and (packed := Copy({self._places[i][0]: live[i] for i in changed}).packed):
            self._before[number] = packed["json"].tobytes()

    def repeat(self, number: int) -> None:
        if text := self._before.get(number):
            edit = Copy.unpack({"json": np.frombuffer(text, np.uint8)}).into(None)
            self._attributes.restore({key: Copy(value) for key, value in edit.items()})

    def _live(self) -> list[object]:
        return list(map(dict.get, self._owners, self._names))


def _version(value: Any) -> object:
    is_counted = isinstance(value, torch.Tensor) and not value.is_inference()
    return _torch_private.version(value) if is_counted else None


def _bytes(value: object) -> object:
    return value.tobytes() if isinstance(value, np.ndarray) else None


def _items(value: object) -> object:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [*items]


_CONTENTS: dict[type, Callable[[Any], Any]] = {
    torch.Tensor: _version,
    np.ndarray: _bytes,
    list: _items,
    dict: _items,
}


def _size(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return 0  # its version is as cheap at any size
    return int(value.size) if isinstance(value, np.ndarray) else len(value)


def _has_changed(one: object, other: object) -> bool:
    if type(one) is list and type(other) is list:
        return len(one) != len(other) or any(map(operator.is_not, one, other))
    return bool(one != other)
