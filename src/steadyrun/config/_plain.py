"""Turning the objects that people keep settings in into plain values."""

from __future__ import annotations

import datetime
import enum
import os
import types
from collections.abc import Mapping
from typing import Any

from steadyrun._lazy import loaded_types
from steadyrun._nested import KeyPath
from steadyrun.config._limits import MAX_DEPTH, TOO_DEEP
from steadyrun.config._trees import dotted, mixed_order
from steadyrun.errors import ConfigError

_NAMED = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType)


def to_plain(tree: object) -> Any:
    """A copy made only of dicts, lists, text, numbers, bools and None.

    Mappings, dataclasses, Namespaces and OmegaConf objects (resolved) become dicts. Tuples,
    NumPy arrays and sets (sorted) become lists. An enum gives its value. Paths, dates, dtypes
    and devices become text, and classes and functions their dotted names. Anything else is a
    TypeError that names the key.

    >>> from argparse import Namespace
    >>> from pathlib import PurePosixPath
    >>> to_plain(Namespace(data=PurePosixPath("/data"), betas=(0.9, 0.99), kind=Namespace))
    {'data': '/data', 'betas': [0.9, 0.99], 'kind': 'argparse.Namespace'}
    """
    return plain(tree)


def plain(value: object, path: KeyPath = (), *, resolve: bool = True) -> Any:
    """`to_plain` for the value at `path`, with a choice about OmegaConf's interpolations."""
    if len(path) > MAX_DEPTH:
        raise ConfigError(f"{_place(path[:3])}: {TOO_DEEP}")
    value = unpack(value, resolve=resolve)
    if isinstance(value, Mapping):
        items = {}
        for key, item in value.items():
            name = _leaf(key, (*path, key))
            if name in items:
                raise ValueError(f"Two keys both become {dotted((*path, name))!r}. Rename one.")
            items[name] = plain(item, (*path, name), resolve=resolve)
        return items
    if isinstance(value, list | tuple | set | frozenset):
        listed = [plain(item, (*path, i), resolve=resolve) for i, item in enumerate(value)]
        return listed if isinstance(value, list | tuple) else sorted(listed, key=mixed_order)
    return _leaf(value, path)


def unpack(value: Any, *, resolve: bool = True) -> Any:
    """The dict or list that a settings object stands for. Other values are returned as given."""
    if isinstance(value, loaded_types("omegaconf", "DictConfig", "ListConfig")):
        from omegaconf import OmegaConf
        from omegaconf.errors import OmegaConfBaseException

        try:
            return OmegaConf.to_container(value, resolve=resolve)
        except OmegaConfBaseException as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(f"Cannot resolve {error.full_key!r}: {cause}") from error
    if hasattr(type(value), "__dataclass_fields__"):
        import dataclasses

        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if isinstance(value, (types.SimpleNamespace, *loaded_types("argparse", "Namespace"))):
        return vars(value)
    return value.tolist() if isinstance(value, loaded_types("numpy", "ndarray")) else value


def _leaf(value: object, path: KeyPath) -> object:
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, enum.Enum):
        simple = isinstance(value.value, str | int | float)
        return _leaf(value.value, path) if simple else value.name
    if isinstance(value, loaded_types("numpy", "floating")):
        return float(value)
    if isinstance(value, loaded_types("numpy", "generic")):
        return _leaf(value.item(), path)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, loaded_types("torch", "dtype", "device") + loaded_types("numpy", "dtype")):
        return str(value)
    if isinstance(value, _NAMED):
        # torch.relu's qualified name holds a private class, by which it cannot be imported.
        builtin = isinstance(value, types.BuiltinFunctionType) and value.__module__
        name = value.__name__ if builtin else value.__qualname__
        return f"{value.__module__}.{name}" if value.__module__ else name
    raise TypeError(
        f"{_place(path)} is of type {type(value).__qualname__}, which has no plain form. "
        "Use text, numbers, bools, None, lists and dicts, or leave it out of the config."
    )


def _place(path: KeyPath) -> str:
    return f"The setting {dotted(path)!r}" if path else "The config"
