"""Comparing and changing values in nested containers. It imports neither torch nor NumPy."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, MutableSequence
from typing import Any, TypeVar, cast

Tree = dict[Any, Any]  # nested plain data, as of a config. Its keys need not be text.
StateDict = dict[str, Any]  # values by name, as a `state_dict()` has them
KeyPath = tuple[Hashable, ...]

T = TypeVar("T")


def same(a: Any, b: Any, *, exact: bool = False, ordered: bool = False) -> bool:
    """Equality at every depth, in which NaN equals NaN and True differs from 1.

    Unless `exact`, 1 equals 1.0, and a tuple or an array equals the list of its values. With
    `ordered`, the order of a dict's keys counts.
    """
    if a is b:
        return True
    if type(a) is type(b) and type(a) in (str, int, float, bool):  # for a listing of many runs
        return bool(a == b or (a != a and b != b))
    if not exact:
        a, b = (value.tolist() if hasattr(type(value), "tolist") else value for value in (a, b))
    elif type(a) is not type(b):
        return False
    elif hasattr(type(a), "shape") and hasattr(type(a), "tolist"):
        return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        if list(a) != list(b) if ordered else a.keys() != b.keys():
            return False
        a, b = list(a.values()), [b[key] for key in a]
    elif not (is_sequence(a) and is_sequence(b)):
        return isinstance(a, bool) == isinstance(b, bool) and bool(a == b or (a != a and b != b))
    if len(a) != len(b):
        return False
    # A sampler may hold a million indices or weights, so these two take no loop in Python.
    if all(map(operator.is_, a, b)):
        return True
    if {*map(type, a), *map(type, b)} in ({int}, {str}):
        return all(map(operator.eq, a, b))
    return all(same(x, y, exact=exact, ordered=ordered) for x, y in zip(a, b, strict=True))


def is_sequence(value: object) -> bool:
    """Also true of OmegaConf's lists, which are no subclass of list."""
    return isinstance(value, (tuple, MutableSequence)) and not isinstance(value, bytearray)


def map_atoms(tree: T, change: Callable[[Any], object]) -> T:
    """A copy of plain data, with `change` applied to each key and each value that holds none."""

    def copy(value: Any) -> object:
        if isinstance(value, dict):
            return {copy(key): copy(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(copy, value))
        is_holder = type(value) in (tuple, set, frozenset)
        return type(value)(map(copy, value)) if is_holder else change(value)

    return cast("T", copy(tree))
