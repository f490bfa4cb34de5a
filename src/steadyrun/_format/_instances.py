"""Named tuples, dataclasses and enums: taken apart, and put together without their constructors.

A file names the class, and only one that the process has loaded is used. Nothing is imported, and
no `__init__`, `__setattr__` or property runs.
"""

from __future__ import annotations

import dataclasses
import enum
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from types import MemberDescriptorType
from typing import Any, TypeVar, cast

TAGS = ("namedtuple", "dataclass", "enum")
F = TypeVar("F", bound=Callable[..., object])


def _cached(function: F) -> F:
    """Keeps the signature: to mypy, a class is not always hashable."""
    return cast(F, lru_cache(maxsize=256)(function))


@_cached
def tag_of(cls: type) -> str | None:
    """Which of the three `cls` is, if its instances are no more than their attributes."""
    if any("__del__" in vars(base) for base in cls.__mro__):  # a file could have that run
        return None
    if issubclass(cls, enum.Enum):
        return "enum"
    if issubclass(cls, tuple):
        return "namedtuple" if hasattr(cls, "_fields") and hasattr(cls, "_make") else None
    if not dataclasses.is_dataclass(cls):
        return None
    try:
        object.__new__(cls)
    except TypeError:  # it extends a built-in type, whose contents would be lost
        return None
    return "dataclass"


def name_of(cls: type) -> str:
    module = vars(cls).get("__module__")
    # A process that multiprocessing spawns runs the script under another name.
    return f"{'__main__' if module == '__mp_main__' else module}:{cls.__qualname__}"


def take_apart(instance: object) -> tuple[dict[str, object], dict[str, object]]:
    """The fields, and any other attributes, such as those from `__post_init__`."""
    cls: type = type(instance)
    slots = {name: getattr(instance, name) for name in _slots(cls) if hasattr(instance, name)}
    attributes = getattr(instance, "__dict__", {}) | slots
    if isinstance(instance, tuple):
        return dict(zip(_fields(cls), instance, strict=True)), attributes
    return {n: attributes.pop(n) for n in _fields(cls) if n in attributes}, attributes


def put_together(cls: type[Any], fields: dict[str, Any], attributes: dict[str, Any]) -> object:
    if issubclass(cls, tuple):
        instance = tuple.__new__(cls, [fields[name] for name in _fields(cls)])
    else:
        instance, attributes = object.__new__(cls), fields | attributes
    slots = _slots(cls)
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(instance, value)
        else:
            vars(instance)[name] = value
    return instance


def find_class(tag: str, name: str, parts: Collection[str]) -> type[Any] | None:
    """The loaded class of this name that has these fields, or for an enum these members."""
    for cls in _called(name):
        if tag_of(cls) != tag:
            continue
        if issubclass(cls, enum.Enum):
            if set(parts) <= cls.__members__.keys():
                return cls
        elif _needed_fields(cls) <= set(parts) <= set(_fields(cls)):
            return cls
    return None


def _called(name: str) -> Iterator[type]:
    """What the module calls so. Then the newest class that calls itself so, as in a function."""
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        found = inspect.getattr_static(found, part, None)  # a module's __getattr__ may import
    if isinstance(found, type):
        yield found
    classes: list[type] = [object]
    for cls in classes:
        subclasses: list[type] = type.__subclasses__(cls)
        classes += (sub for sub in subclasses if sub.__base__ is cls)
    yield from (cls for cls in reversed(classes) if name_of(cls) == name)


@_cached
def _fields(cls: Any) -> list[str]:
    if tag_of(cls) == "namedtuple":
        return list(cls._fields)
    return [field.name for field in dataclasses.fields(cls)]


def _needed_fields(cls: type[Any]) -> set[str]:
    """Not those that may be unset, nor those for which the class has a default or a property."""
    if issubclass(cls, tuple):
        return set(_fields(cls))
    given = (field.name for field in dataclasses.fields(cls) if field.init)
    return {name for name in given if name in _slots(cls) or not hasattr(cls, name)}


@_cached
def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    members = (item for base in reversed(cls.__mro__) for item in vars(base).items())
    return {name: slot for name, slot in members if type(slot) is MemberDescriptorType}
