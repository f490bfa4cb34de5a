"""An object's settings as the script built it, then and now.

Comparing the two tells the user's changes from training's own, such as a decayed rate.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from steadyrun._changes import UNSET, Change
from steadyrun._format import Place, digest
from steadyrun._tensors import is_lazy, raw_bytes
from steadyrun._tracking._modules import TrackedModule
from steadyrun._tracking._tracked import Tracked, find

Settings = dict[Place, Any]

ARRAYS = (torch.Tensor, np.ndarray)
_SCALARS = {bool, int, float, str, type(None)}
_MOST_SETTINGS = 256  # a list, or an object of unknown kind, that has more holds data


def settings(tracked: Tracked) -> Settings:
    """The plain values in an object's state, by place. A module's are its buffers and constants."""
    if isinstance(tracked, TrackedModule):
        state = tracked.get()
        constants = [k for k in map(str, tracked.frozen_keys()) if _size(state.get(k)) == 1]
        keys = [*map(str, tracked.own_keys()), *constants]
        return {(key,): _summary(state[key]) for key in keys if key in state}
    if tracked.kind == "optimizer":
        groups = [{**g, "params": None, "param_names": None} for g in tracked.obj.param_groups]
        return dict(_scalars(groups, ("param_groups",)))
    if tracked.kind == "scheduler":
        return dict(_scalars(tracked.get(), ()))
    if tracked.kind == "generator":
        return {}
    plain: Settings = {}
    arrays: Settings = {}
    for place, value in _small_values(tracked.get(), ()):
        (arrays if isinstance(value, ARRAYS) else plain)[place] = value
        if len(plain) > _MOST_SETTINGS:
            return {}
    if tracked.kind == "ema" or len(arrays) > _MOST_SETTINGS:
        return plain
    return plain | {place: _summary(array) for place, array in arrays.items()}


def _size(value: Any) -> float:
    is_array = isinstance(value, ARRAYS) and not is_lazy(value)
    return math.prod(value.shape) if is_array else math.inf


def _summary(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        data = memoryview(array.tobytes())
    elif type(array) in (torch.Tensor, torch.nn.Parameter) and array.layout == torch.strided:
        data = raw_bytes(array.detach())
    else:
        return None
    is_scalar = _size(array) == 1 and type(array.item()) in _SCALARS
    return array.item() if is_scalar else f"hash {digest(data)[:12]}"


def _scalars(value: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    """An optimizer's or a scheduler's settings, whose lists have an entry for each group."""
    if isinstance(value, np.generic) or (torch.is_tensor(value) and value.numel() == 1):
        value = value.item()
    if type(value) in _SCALARS or (type(value) is tuple and set(map(type, value)) <= _SCALARS):
        yield place, value
    for key, item in _children(value):
        yield from _scalars(item, (*place, key))


def _small_values(value: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    """Any other object's. A list of scalars is one value, so that none ends up half replaced."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in _SCALARS or _size(value) <= _MOST_SETTINGS:
        yield place, value
    elif is_sequence(value) and len(value) > _MOST_SETTINGS:
        return
    elif is_sequence(value) and set(map(type, value)) <= _SCALARS:
        yield place, value[:]
    else:
        for key, item in _children(value):
            yield from _small_values(item, (*place, key))


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list) else ()


def is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple)


def differ(a: Any, b: Any) -> bool:
    if is_sequence(a) and is_sequence(b):  # a config holds a list where an object may hold a tuple
        return len(a) != len(b) or any(map(differ, a, b))
    if isinstance(a, ARRAYS):
        return True
    return bool(a != b and repr(a) != repr(b))  # NaN equals NaN


@dataclass
class Compared:
    tracked: Tracked
    then: Settings
    now: Settings
    stored: Any  # an outline of the stored state, but whole for schedulers and parameter groups
    read: Callable[..., Any]  # the stored value at a place

    def __post_init__(self) -> None:
        # A setting that only one side has comes from another torch, except among milestones.
        places = [p for p in self.then | self.now if "milestones" in p[:-1]]
        places += [place for place in self.now if place in self.then]
        pairs = {p: (self.then.get(p, UNSET), self.now.get(p, UNSET)) for p in places}
        self.changed = {
            place: Change(self._name(place), old, new)
            for place, (old, new) in pairs.items()
            if differ(old, new)
        }

    def reached(self, place: Place) -> Any:
        """The stored value, in the form that `then` has."""
        value = find(self.stored, place)
        return _summary(self.read(*place)) if isinstance(value, ARRAYS) else value

    def _name(self, place: Place) -> str:
        if self.tracked.kind == "optimizer":
            place = place[1:] if len(self.tracked.obj.param_groups) > 1 else place[2:]
        return ".".join(map(str, (self.tracked.name, *place)))
