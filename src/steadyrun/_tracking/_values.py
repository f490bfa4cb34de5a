"""Tensors, arrays, containers and generators, all restored in place."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from steadyrun._data import get_state, set_state
from steadyrun._format import Place
from steadyrun._tracking._tracked import Tracked, find, mismatch
from steadyrun.checkpoint import Into

MUTABLE = (torch.Tensor, np.ndarray, dict, list, set, deque, bytearray)


class TrackedGenerator(Tracked):
    kind = "generator"

    def get(self) -> Any:
        return get_state(self.obj)

    def set(self, stored: Any, notes: Any) -> None:
        set_state(self.obj, stored)


class TrackedValue(Tracked):
    """What training changed in place is restored in place, so that other names for it still hold.

    What training replaced is replaced, since the script may still use the old object elsewhere.
    """

    kind = "value"

    def __init__(self, name: str, obj: Any) -> None:
        super().__init__(name, obj)
        self._as_built: dict[Place, Any] = {}

    def note_as_built(self) -> None:
        self._as_built = dict(_mutables(self.obj, ()))

    def get(self) -> Any:
        return self.obj

    def notes(self) -> list[Place]:
        return [place for place, value in self._as_built.items() if find(self.obj, place) is value]

    def prepare(self, outline: Any, notes: list[Place]) -> None:
        pairs = ((place, find(outline, place), find(self.obj, place)) for place in notes)
        problems = [
            mismatch((self.name, *place), stored, live)
            for place, stored, live in pairs
            if isinstance(stored, torch.Tensor) and isinstance(live, torch.Tensor)
        ]
        if not isinstance(self.obj, np.ndarray) and _family(outline) is not _family(self.obj):
            problems.append(f"it was a {type(outline).__name__}, not a {type(self.obj).__name__}")
        if any(problems):
            raise self.misfit(list(filter(None, problems)))

    def destinations(self, notes: list[Place]) -> Into:
        in_place, otherwise = set(notes), super().destinations(notes)

        def into(place: Place, stored: torch.Tensor) -> torch.Tensor | None:
            live = find(self.obj, place[1:])
            if place[1:] in in_place and isinstance(live, torch.Tensor):
                return live
            return otherwise(place, stored)

        return into

    def set(self, stored: Any, notes: list[Place]) -> None:
        self._merge(self.obj, stored, (), set(notes))

    def _merge(self, live: Any, stored: Any, place: Place, in_place: Any) -> Any:
        if live is stored or _family(live) is not _family(stored):
            return stored
        if type(stored) is tuple:
            return tuple(self._merged_items(live, enumerate(stored), place, in_place).values())
        if place not in in_place:
            return stored
        if isinstance(live, np.ndarray):
            if (live.shape, live.dtype) != (stored.shape, stored.dtype):
                then, now = (f"{array.dtype} {list(array.shape)}" for array in (stored, live))
                raise self.misfit([f"an array was {then}, and now is {now}"])
            live[...] = stored
        elif isinstance(live, torch.Tensor):  # a sparse one, or a second name for a tied one
            live.detach().copy_(stored)
        elif isinstance(live, (dict, set)):
            if isinstance(live, dict):
                stored = self._merged_items(live, stored.items(), place, in_place)
            live.clear()
            live.update(stored)
        else:
            items = self._merged_items(live, enumerate(stored), place, in_place).values()
            live.clear()
            live.extend(items)
        return live

    def _merged_items(self, live: Any, items: Any, place: Place, in_place: Any) -> dict[Any, Any]:
        return {
            key: self._merge(find(live, (key,)), item, (*place, key), in_place)
            for key, item in items
        }


def _family(value: Any) -> type:
    return next((kind for kind in MUTABLE if isinstance(value, kind)), type(value))


def _mutables(value: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    if isinstance(value, MUTABLE):
        yield place, value
    if isinstance(value, (dict, list, tuple)) and len(place) < 8:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _mutables(item, (*place, key))
