"""The state that a script holds and does not track, by the names that the script gives it."""

from __future__ import annotations

import inspect
import random
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from functools import cache
from itertools import chain, islice
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from steadyrun._check._orders import Digests
from steadyrun._check._probe._digests import by_key
from steadyrun._data import GENERATORS, get_state, has_state
from steadyrun._tensors import fingerprint
from steadyrun.optim import EMA

_MOST_VISITS = 1500  # at each step; the nearest come first
_MOST_ITEMS = 16  # of a list or dict that may hold optimizers or the like
_CONTAINERS = (dict, list, tuple, set, deque)
_DATA = (int, float, type(None), torch.Tensor, np.ndarray, np.generic, *_CONTAINERS)
_KINDS: list[tuple[Any, str]] = [
    (torch.optim.Optimizer, "optimizer"),
    (LRScheduler, "scheduler"),
    (torch.amp.GradScaler, "scaler"),
    (EMA, "EMA"),
    (torch.nn.Module, "module"),
    (GENERATORS, "generator"),
]
_KINDS_BY_NAME = {
    "EMA": re.compile("EMA|Ema(?![a-z])|MovingAverage"),
    "scheduler": re.compile("Sched"),
}


class Variable(NamedTuple):
    kind: str
    digests: Digests


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def untracked(tracked: list[Any]) -> dict[str, Variable]:
    """What the script's variables lead to, through its own objects' attributes."""
    held = _held_by(tracked)
    found: dict[str, Variable] = {}
    visited: dict[int, object] = {}  # keeps them alive, so that no id is used twice
    own, elsewhere = _roots()
    queue = deque(own)
    for _ in range(_MOST_VISITS):
        if not queue:  # only now, since a large project's globals could use up all the visits
            queue, elsewhere = deque(elsewhere), []
        if not queue:
            break
        name, value = queue.popleft()
        if name in found or id(value) in visited:
            continue
        if not issubclass(type(value), (int, float, type(None), tuple)):
            visited[id(value)] = value
        try:
            if id(value) not in held and (variable := _describe(value, held)):
                found[name] = variable
            queue.extend(_members(name, value))
        except Exception:  # a stranger's object may raise anything, and this is only a search
            continue
    return found


def names_of(tracked: dict[str, Any]) -> dict[str, str]:
    """The script's variables that hold a tracked object, each with the name it is tracked by."""
    by_id = {id(obj): name for name, obj in tracked.items()}
    return {name: by_id[id(value)] for name, value in _roots()[0] if id(value) in by_id}


def rebound(names: dict[str, str], tracked: dict[str, Any]) -> dict[str, str]:
    """Those of `names` that now hold something else."""
    variables = [(name, value) for name, value in _roots()[0] if name in names]
    faithful = {name for name, value in variables if value is tracked.get(names[name])}
    return {name: names[name] for name, _ in variables if name not in faithful}


def _roots() -> tuple[list[tuple[str, object]], list[tuple[str, object]]]:
    """The variables of the user's running code, and the globals of their other modules."""
    running, own, elsewhere = set(), [], []
    for frame in callers(inspect.currentframe()):
        if is_users(module := frame.f_globals.get("__name__")):
            running.add(module)
            own += _public(frame.f_locals) + _public(frame.f_globals)
    for name, other in list(sys.modules.items()):
        if name not in running and is_users(name):
            elsewhere += _public(vars(other), f"{name}.")
    return own, elsewhere


def _public(names: Any, prefix: str = "") -> list[tuple[str, object]]:
    # IPython keeps its history under names like these.
    hidden = ("__", "_i", "_oh", "_dh") if not prefix else "__"
    return [
        (prefix + name, value)
        for name, value in list(names.items())
        if not name.startswith(hidden) and name != "_"
    ]


@cache
def is_users(module: str | None) -> bool:
    file = inspect.getattr_static(sys.modules.get(module or ""), "__file__", None)  # some are lazy
    if module == "__main__" or not isinstance(file, str):
        return module == "__main__"
    path = Path(file)
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    ours = str(module).partition(".")[0] in ("steadyrun", "torch", "__mp_main__")
    return not (installed or ours or path.is_relative_to(sysconfig.get_path("stdlib")))


def _held_by(tracked: list[object]) -> set[int]:
    held = set(map(id, tracked))
    for obj in tracked:
        if isinstance(obj, torch.nn.Module):
            held.update(map(id, chain(obj.modules(), obj.parameters(), obj.buffers())))
        elif isinstance(obj, torch.optim.Optimizer):
            held.update(map(id, obj.param_groups))
        elif isinstance(obj, LRScheduler):  # a SequentialLR saves its parts
            lists = [value for value in vars(obj).values() if isinstance(value, (list, tuple))]
            held |= _held_by([part for part in chain(*lists) if isinstance(part, LRScheduler)])
    return held


def _kind(value: object) -> str | None:
    kind = next((kind for types, kind in _KINDS if issubclass(type(value), types)), None)
    if kind is None and has_state(type(value)):  # timm's, say, or the script's own
        name = type(value).__name__
        return next((kind for kind, words in _KINDS_BY_NAME.items() if words.search(name)), None)
    return kind


def _describe(value: Any, held: set[int]) -> Variable | None:
    kind = _kind(value)
    if _has_only(held, value):  # such as the groups that an optimizer was built from
        return None
    if kind is None:
        is_data = issubclass(type(value), _DATA)
        return Variable("variable", {"": fingerprint(value, glance=True)}) if is_data else None
    if kind == "generator":
        if isinstance(value, random.SystemRandom) or value is torch.default_generator:
            return None
        return Variable(kind, {"": fingerprint(get_state(value))})
    if kind == "module":  # its state_dict() may talk to other ranks
        tensors = chain(value.named_parameters(), value.named_buffers())
        state = {key: tensor for key, tensor in tensors if id(tensor) not in held}
        held.update(map(id, state.values()))  # so that its layers are not named again
    else:
        state = dict(value.state_dict())
        state.pop("_step_count", None)  # counts calls, also of a scheduler that is told the step
    return Variable(kind, by_key(state, glance=True)) if state else None


def _has_only(held: set[int], value: Any) -> bool:
    if type(value) not in (dict, list, tuple) or not value:
        return False
    return all(id(item) in held for item in (value.values() if type(value) is dict else value))


def _members(name: str, value: Any) -> list[tuple[str, object]]:
    kind = type(value)
    if issubclass(kind, (dict, list, tuple)):
        items = dict.items(value) if issubclass(kind, dict) else enumerate(value)
        return [
            (f"{name}[{key!r}]", item)
            for key, item in islice(items, _MOST_ITEMS)
            if isinstance(key, (str, int)) and not issubclass(type(item), _DATA)
        ]
    if issubclass(kind, torch.nn.Module):
        own = {k: v for k, v in vars(value).items() if not k.startswith("_") and k != "training"}
        members = (own if is_users(kind.__module__) else {}) | dict(value.named_children())
        return _public(members, f"{name}.")
    if issubclass(kind, DataLoader):
        return [(f"{name}.{key}", getattr(value, key)) for key in ("dataset", "collate_fn")]
    opens = issubclass(kind, (Dataset, SimpleNamespace)) or is_users(kind.__module__)
    if opens and _kind(value) is None:
        return _public(getattr(value, "__dict__", {}), f"{name}.")
    return []
