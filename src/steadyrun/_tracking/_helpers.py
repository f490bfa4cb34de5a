"""The objects that a module or an optimizer holds, and that its `state_dict()` leaves out.

Such are a running normalizer, a teacher kept in a list, and the optimizer within SAM. Of a
library's object only the state that it declares is taken: the rest may be a file or a connection.
"""

from __future__ import annotations

import os
import site
import sys
import sysconfig
from abc import ABC
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import cache
from types import SimpleNamespace
from typing import Any, Generic

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from steadyrun._nested import StateDict
from steadyrun._tracking._adapter import Surroundings
from steadyrun._tracking._summaries import SCALARS
from steadyrun._tracking._trees import children
from steadyrun.optim import EMA

_HOLD_NOTHING_ELSE = (object, ABC, Generic, SimpleNamespace, Namespace)
_DEEPEST = 8


class Declared:
    """What an object with a `state_dict` holds, as named values that can be set one by one."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj

    def values(self) -> StateDict:
        return dict(self.obj.state_dict())

    def load(self, values: StateDict) -> None:
        self.obj.load_state_dict(self.obj.state_dict() | values)


class _Weights(Declared):
    """Those that no tracked module has."""

    def __init__(self, obj: Module, around: Surroundings) -> None:
        super().__init__(obj)
        self._known = set(map(id, around.module_parameters().values()))

    def values(self) -> StateDict:
        state = self.obj.state_dict(keep_vars=True).items()
        return {k: v.detach() for k, v in state if torch.is_tensor(v) and id(v) not in self._known}


class _Moments(Declared):
    """An optimizer's state and groups, as far as its `wrapper` does not store them."""

    def __init__(self, obj: Optimizer, around: Surroundings, wrapper: Optimizer | None) -> None:
        super().__init__(obj)
        self._around, self._wrapper = around, wrapper

    def values(self) -> StateDict:
        stored = set(map(id, _tensors(self._wrapper.state_dict()))) if self._wrapper else set()
        values = {key: holder[at] for key, (holder, at) in self._places().items() if at in holder}
        return {k: v for k, v in values.items() if stored.isdisjoint(map(id, _tensors(v)))}

    def load(self, values: StateDict) -> None:
        for key, (holder, at) in self._places().items():
            if key in values:
                holder[at] = values[key]

    def _places(self) -> dict[str, tuple[Any, Any]]:
        names = {id(p): name for name, p in self._around.module_parameters().items()}
        wrappers = set(map(id, self._wrapper.param_groups)) if self._wrapper else set()
        places = {}
        for number, group in enumerate(self.obj.param_groups):
            for index, p in enumerate(group["params"]):
                places[f"state.{names.get(id(p), f'{number}.{index}')}"] = self.obj.state, p
            if id(group) not in wrappers:
                places |= {f"{number}.{key}": (group, key) for key in group if key != "params"}
        return places


def helpers(
    holders: StateDict, values_of: Callable[[Any], StateDict], around: Surroundings
) -> StateDict:
    """By path, what `holders` lead to and the script does not track."""
    root = holders.get("")
    wrapper = root if isinstance(root, Optimizer) else None
    found: dict[str, object] = {}
    seen = set(map(id, holders.values()))

    def visit(path: str, value: object, depth: int) -> None:
        if type(value) in SCALARS or id(value) in seen or depth > _DEEPEST:
            return
        seen.add(id(value))
        items = children(value) if isinstance(value, (dict, list, tuple)) else ()
        if items or isinstance(value, torch.Tensor) or around.is_tracked(value):
            pass
        elif isinstance(value, Module):
            found[path] = _Weights(value, around)
        elif isinstance(value, Optimizer):
            found[path] = _Moments(value, around, wrapper)
        elif isinstance(value, (LRScheduler, torch.amp.GradScaler, EMA)):
            found[path], items = Declared(value), [("optimizer", getattr(value, "optimizer", None))]
        elif all(map(_is_open, type(value).__mro__)) and type(value).__dictoffset__:
            found[path], items = value, vars(value).items()
        for key, item in items:
            visit(f"{path}.{key}", item, depth + 1)

    for path, holder in holders.items():
        for key, value in values_of(holder).items():
            visit(f"{path}.{key}".lstrip("."), value, 0)
    if wrapper and type(wrapper).state_dict is not Optimizer.state_dict:
        found["state"] = _Moments(wrapper, around, wrapper)  # as Lookahead's slow weights
    return found


def _is_open(kind: type) -> bool:
    return kind in _HOLD_NOTHING_ELSE or is_the_scripts(kind.__module__)


@cache
def is_the_scripts(module: str) -> bool:
    """Whether it belongs to the user's project, and not to Python or an installed library."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None or module.partition(".")[0] == "steadyrun":
        return module == "__main__"
    libraries = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    return not file.startswith(tuple(folder + os.sep for folder in libraries))


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if torch.is_tensor(value):
        yield value
    for _, item in children(value):
        yield from _tensors(item)
