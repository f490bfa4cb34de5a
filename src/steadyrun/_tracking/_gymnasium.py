"""Gymnasium's environments, which have no `state_dict`: the attributes of every layer are stored.

An object becomes a dict of its attributes with its class's name. A restore fills the live objects,
and makes new ones only of classes that the environment's own modules have.
"""

from __future__ import annotations

import copy
import inspect
import logging
import random
import sys
from collections import deque
from collections.abc import Callable
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Any, Generic

import numpy as np
import torch

from steadyrun._data import GENERATORS, get_state, has_state, set_state
from steadyrun._format import Place
from steadyrun._nested import StateDict
from steadyrun._tensors import fingerprint
from steadyrun._tracking._adapter import Adapter, Settings, Surroundings
from steadyrun._tracking._stored import Stored
from steadyrun._tracking._summaries import SCALARS, can_store
from steadyrun._tracking._trees import children, find, put
from steadyrun.errors import StateError

_CLASS, _STATE, _SAME_AS, _CODE = "__class__", "__state__", "__same_as__", "__code__"
# How it was made, and readings of a clock that mean nothing in another process.
_NO_STATE = {"spec", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"}
_NO_STATE |= {"metadata", "_metadata", "render_mode", "env_fns", "__orig_class__"}
_NO_STATE |= {"episode_start_time", "episode_start_times", "time_queue"}


class EnvironmentAdapter(Adapter):
    scope = "rank"

    @classmethod
    def accepts(cls, obj: object) -> bool:
        return "gymnasium" in sys.modules and _is_env(obj) and not has_state(obj)

    def __init__(self, name: str, obj: Any, around: Surroundings) -> None:
        super().__init__(name, obj, around)
        self._modules: set[str] = set()  # those that define what the script built
        self._classes: dict[str, type] = {}
        self._samplers: dict[Place, str] = {}  # the spaces' generators, as built

    def capture(self) -> object:
        return _Capture(self).visit(self.obj, ())

    def settings(self) -> Settings:
        """Not its generators and arrays, which differ after every unseeded reset."""
        settings = super().settings().items()
        drawn = {"_np_random", "_np_random_seed", _STATE, _SAME_AS, _CLASS, _CODE}
        return {p: v for p, v in settings if type(v) in SCALARS and drawn.isdisjoint(p)}

    def is_setting(self, value: object, has_moved: Callable[[], bool]) -> bool:
        return not has_moved()  # a time limit, but not the position that a reset drew

    def counts_on_one_side(self, place: Place) -> bool:
        return False

    def may_hold_weights(self) -> bool:
        return False

    def note_as_built(self) -> None:
        self.capture()
        self._modules = {kind.__module__ for kind in self._classes.values()}

    def restore(self, stored: Stored) -> None:
        _Restore(self).visit(self.obj, stored.read(), ())

    def class_named(self, name: str) -> type | None:
        for module in sorted(self._modules) if name not in self._classes else ():
            if isinstance(kind := getattr(sys.modules.get(module), name, None), type):
                self._classes[name] = kind
        return self._classes.get(name)

    def is_idle(self, place: Place, generator: Any) -> bool:
        """A space's generator that is neither seeded nor used would make equal runs differ."""
        now = fingerprint(generator and get_state(generator))
        if not self._modules:
            self._samplers[place] = now
        return self._samplers.get(place) == now

    def class_name(self, kind: type) -> str | None:
        """None for a class that a resume would not find."""
        if not self._modules:
            self._classes.setdefault(kind.__name__, kind)
        return kind.__name__ if self.class_named(kind.__name__) else None


class _Drawing(Exception):
    """An attribute holds pygame's objects, which `render` makes again."""


class _Capture:
    def __init__(self, adapter: EnvironmentAdapter) -> None:
        self._adapter = adapter
        self._seen: dict[int, tuple[Place, object]] = {}  # with the value, so its id stays its own

    def visit(self, value: Any, place: Place) -> Any:
        kind = type(value)
        if kind in SCALARS or isinstance(value, (np.generic, np.dtype, Enum)):
            return value
        if kind.__module__.startswith("pygame"):
            raise _Drawing
        if _is_code(value):
            return {_CODE: True}
        if isinstance(value, tuple):
            return tuple.__new__(kind, [self.visit(v, (*place, i)) for i, v in children(value)])
        if id(value) in self._seen:
            return {_SAME_AS: self._seen[id(value)][0]}
        self._seen[id(value)] = place, value
        if isinstance(value, (dict, list, deque)):
            node = copy.copy(value)
            for key, item in children(value):
                put(node, key, self.visit(item, (*place, key)))
            return node
        if isinstance(value, GENERATORS):
            return {_CLASS: _generator_name(value), _STATE: (get_state(value),)}
        if has_state(value):
            return {_CLASS: kind.__name__, _STATE: (value.state_dict(),)}
        if _is_env(value) or _is_pure_python(kind):
            return self._object(value, place)
        if not can_store(value):
            raise self._refusal(place, kind)
        return value

    def _object(self, value: object, place: Place) -> dict[str, Any]:
        if isinstance(value, sys.modules["gymnasium"].vector.AsyncVectorEnv):
            raise StateError(
                f"run.track({self._adapter.name}=...) cannot reach environments in other "
                "processes. Use SyncVectorEnv, or "
                'gymnasium.make_vec(..., vectorization_mode="sync").'
            )
        is_space = isinstance(value, sys.modules["gymnasium"].Space)
        node = {_CLASS: self._adapter.class_name(type(value))}
        if node[_CLASS] is None:
            raise self._refusal(place, type(value))
        for key, item in _attributes(value).items():
            if key == "_np_random" and is_space and self._adapter.is_idle(place, item):
                continue
            known = len(self._seen)
            try:
                node[key] = self.visit(item, (*place, key))
            except _Drawing:
                self._seen = dict(list(self._seen.items())[:known])
        return node

    def _refusal(self, place: Place, kind: type) -> StateError:
        return StateError(
            f"{self._adapter.name_of(place)} is a {kind.__module__}.{kind.__name__}, "
            "whose state a checkpoint cannot capture. Give the environment that holds it, or a "
            "wrapper around that, state_dict() and load_state_dict(). The layers outside it are "
            "still captured for you."
        )


class _Restore:
    def __init__(self, adapter: EnvironmentAdapter) -> None:
        self._adapter = adapter
        self._made: dict[Place, object] = {}
        self._filled: dict[int, object] = {}  # what was one object as built may be two by now

    def visit(self, live: object, node: object, place: Place) -> Any:
        if isinstance(node, dict) and _SAME_AS in node:
            return self._made[node[_SAME_AS]]
        if isinstance(node, dict) and _CODE in node:
            if not _is_code(live):
                raise self._misfit(place, "a function", live)
            return live
        if isinstance(node, dict) and _CLASS in node:
            return self._object(live, node, place)
        self._made[place] = node
        items = {k: self.visit(find(live, (k,)), item, (*place, k)) for k, item in children(node)}
        if isinstance(node, tuple):
            return tuple.__new__(type(node), items.values())
        for key, item in items.items():
            put(node, key, item)
        return node

    def _object(self, live: Any, node: StateDict, place: Place) -> object:
        name = node.pop(_CLASS)
        now = _generator_name(live) if isinstance(live, GENERATORS) else type(live).__name__
        if now != name or id(live) in self._filled:
            if _is_env(live) or (made := self._new(name, node)) is None:
                raise self._misfit(place, f"a {name}", live)
            live = made
        self._made[place] = self._filled[id(live)] = live
        if isinstance(live, sys.modules["gymnasium"].wrappers.PassiveEnvChecker):
            # It would compare the first step with a reset that a resume need not make.
            vars(live).update(checked_step=True, checked_data_reuse=True)
        if _STATE not in node:
            for key, item in node.items():
                new = self.visit(_attributes(live).get(key), item, (*place, key))
                object.__setattr__(live, key, new)
        elif isinstance(live, GENERATORS):
            set_state(live, *node[_STATE])
        else:
            live.load_state_dict(*node[_STATE])
        return live

    def _new(self, name: str, node: dict[str, object]) -> object:
        if name in _GENERATORS:
            return _GENERATORS[name]()
        kind = None if _STATE in node else self._adapter.class_named(name)
        if kind is None or not _is_pure_python(kind):
            return None
        return kind() if kind is SimpleNamespace else object.__new__(kind)

    def _misfit(self, place: Place, what: str, live: object) -> Exception:
        name = self._adapter.name_of(place)
        return self._adapter.misfit([f"{name} was {what}, and now is a {type(live).__name__}"])


def _numpy_generator(bits: str) -> np.random.Generator:
    return np.random.Generator(getattr(np.random, bits)())


_GENERATORS: dict[str, Callable[[], Any]] = {
    "torch.Generator": torch.Generator,
    "numpy.RandomState": np.random.RandomState,
    "random.Random": random.Random,
}
_GENERATORS |= {
    f"numpy.{bits}": partial(_numpy_generator, bits)
    for bits in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
}


def _generator_name(generator: object) -> str:
    kind = type(getattr(generator, "bit_generator", generator))
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def _is_env(value: object) -> bool:
    library = sys.modules["gymnasium"]
    return isinstance(value, (library.Env, library.vector.VectorEnv))


def _is_code(value: object) -> bool:
    is_function = inspect.isroutine(value) or isinstance(value, (partial, np.ufunc))
    return is_function or inspect.ismodule(value) or isinstance(value, (type, logging.Logger))


def _is_pure_python(kind: type) -> bool:
    """Whether its attributes are all that an instance holds."""
    bases = [base for base in kind.__mro__ if base not in (object, Generic, SimpleNamespace)]
    is_open = all(inspect.isfunction(f) for base in bases if (f := vars(base).get("__init__")))
    has_hidden = any(vars(base).get("__slots__") or "__new__" in vars(base) for base in bases)
    return is_open and not has_hidden and bool(kind.__dictoffset__)


def _attributes(value: object) -> dict[str, object]:
    library = sys.modules["gymnasium"]
    found = {key: item for key, item in sorted(vars(value).items()) if key not in _NO_STATE}
    if isinstance(value, library.Space):  # its bounds never change, and can be large
        keys = ("_np_random", "spaces", "feature_space", "node_space", "edge_space")
        return {key: found[key] for key in keys if key in found}
    if isinstance(value, library.wrappers.PassiveEnvChecker):
        return {"env": value.env}
    return found
