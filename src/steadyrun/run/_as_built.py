"""An object's settings as the script built it, then and now.

Comparing the two tells the user's changes from training's own, such as a decayed rate.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from steadyrun.checkpoint._manifest import digest
from steadyrun.checkpoint._memory import is_lazy, raw_bytes
from steadyrun.checkpoint._values import Place
from steadyrun.run._changes import UNSET, Change
from steadyrun.run._tracked import Tracked
from steadyrun.run._tracked_modules import TrackedModule

Settings = dict[Place, Any]

_SCALARS = {bool, int, float, str, type(None)}
_MOST_SETTINGS = 256  # a list, or an object of unknown kind, that has more holds data


def settings(tracked: Tracked) -> Settings:
    """The plain values in an object's state, by place. A module's are its buffers."""
    if isinstance(tracked, TrackedModule):
        state = tracked.get()
        return {(key,): _summary(state[key]) for key in tracked.own_keys() if key in state}
    if tracked.kind == "optimizer":
        groups = [{**g, "params": None, "param_names": None} for g in tracked.obj.param_groups]
        return dict(_scalars(groups, ("param_groups",)))
    if tracked.kind == "scheduler":
        return dict(_scalars(tracked.get(), ()))
    if tracked.kind == "generator":
        return {}
    found = dict(islice(_plain_values(tracked.get(), ()), _MOST_SETTINGS + 1))
    return found if len(found) <= _MOST_SETTINGS else {}


def _summary(buffer: torch.Tensor) -> Any:
    if type(buffer) is not torch.Tensor or is_lazy(buffer) or buffer.layout != torch.strided:
        return None
    return buffer.item() if buffer.numel() == 1 else f"hash {digest(raw_bytes(buffer))[:12]}"


def _scalars(value: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    """An optimizer's or a scheduler's settings, whose lists have an entry for each group."""
    if isinstance(value, np.generic) or (torch.is_tensor(value) and value.numel() == 1):
        value = value.item()
    if type(value) in _SCALARS or (type(value) is tuple and set(map(type, value)) <= _SCALARS):
        yield place, value
    for key, item in _children(value):
        yield from _scalars(item, (*place, key))


def _plain_values(value: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    """Any other object's. A list of scalars is one value, so that none ends up half replaced."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in _SCALARS:
        yield place, value
    elif is_sequence(value) and len(value) > _MOST_SETTINGS:
        return
    elif is_sequence(value) and set(map(type, value)) <= _SCALARS:
        yield place, value[:]
    else:
        for key, item in _children(value):
            yield from _plain_values(item, (*place, key))


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list) else ()


def is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple)


def differ(a: Any, b: Any) -> bool:
    if is_sequence(a) and is_sequence(b):  # a config holds a list where an object may hold a tuple
        return len(a) != len(b) or any(map(differ, a, b))
    if isinstance(a, (torch.Tensor, np.ndarray)):
        return True
    return bool(a != b and repr(a) != repr(b))  # NaN equals NaN


@dataclass
class Compared:
    tracked: Tracked
    then: Settings
    now: Settings
    stored: Any  # an outline of the stored state, but whole for schedulers and parameter groups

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

    def _name(self, place: Place) -> str:
        if self.tracked.kind == "optimizer":
            place = place[1:] if len(self.tracked.obj.param_groups) > 1 else place[2:]
        return ".".join(map(str, (self.tracked.name, *place)))
