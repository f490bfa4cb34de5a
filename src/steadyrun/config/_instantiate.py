"""Building the objects that a config names. Nothing else in steadyrun imports what a file says."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Mapping
from typing import Any

from steadyrun._nested import KeyPath
from steadyrun._secrets import hide_settings
from steadyrun._wording import did_you_mean
from steadyrun.config._config import Config
from steadyrun.config._plain import unpack
from steadyrun.config._trees import dotted
from steadyrun.errors import ConfigError


def import_object(name: str) -> Any:
    """The module, or the attribute at any depth, that a dotted name refers to.

    `package.module:attribute` works too, and so does a built-in's bare name.

    >>> import_object("pathlib.Path.cwd").__name__
    'cwd'
    """
    if not isinstance(name, str):
        raise TypeError(f"Expected a dotted name such as 'torch.optim.AdamW', not {name!r}.")
    parts = name.replace(":", ".", 1).split(".")
    if not all(part.replace("-", "_").isidentifier() for part in parts):
        raise ConfigError(f"Expected a dotted name such as 'torch.optim.AdamW', not {name!r}.")
    found: Any = _module(parts[0], name) or getattr(
        importlib.import_module("builtins"), parts[0], None
    )
    if found is None:
        raise ConfigError(
            f"Cannot import {name!r}: there is no module {parts[0]!r}. Give the full dotted "
            "name, and check that the package is installed or on the path."
        )
    for depth, part in enumerate(parts[1:], 1):
        # A package often exports a function under the name of the submodule that defines it.
        is_last = depth == len(parts) - 1
        module = None
        if hasattr(found, "__path__") and not (is_last and hasattr(found, part)):
            module = _module(dotted(parts[: depth + 1]), name)
        if module is None and not hasattr(found, part):
            raise ConfigError(
                f"Cannot import {name!r}: {dotted(parts[:depth])} has no {part!r}."
                + did_you_mean(part, dir(found))
            )
        found = module or getattr(found, part)
    return found


def _module(module: str, name: str) -> object:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            return None
        raise ConfigError(f"Cannot import {name!r}: importing {module} failed: {error}") from error


def instantiate(spec: object, /, type_field: str = "type", **extra: object) -> Any:
    """Calls what `spec[type_field]` or `spec["_target_"]` names, with the other keys as arguments.

    This runs code that the config chooses, so use it only on configs that you trust.

    `extra` adds or replaces arguments, and is passed as it is. Nested specs are built first; a
    nested `type` counts only if it is a dotted name and no `_target_` is around it. Hydra's
    `_partial_`, `_args_` and `_recursive_` are understood. `spec` is not changed.

    >>> instantiate({"type": "fractions.Fraction", "numerator": 3}, denominator=4)
    Fraction(3, 4)
    >>> instantiate({"_target_": "int", "_partial_": True, "base": 2})("101")
    5
    """
    spec = unpack(spec)
    if not isinstance(spec, Mapping):
        raise TypeError(f"A spec is a mapping with a {type_field!r} key, not {spec!r}.")
    if not {"_target_", type_field} & {*spec, *extra}:
        raise ConfigError(
            f"The spec needs a {type_field!r} or '_target_' key, but has only {list(spec)}."
        )
    return _call(spec, type_field, (), extra)


def _call(spec: Mapping[Any, object], field: str, path: KeyPath, extra: dict[str, Any]) -> object:
    arguments = {**spec, **extra}
    if "_target_" in arguments:
        field = "_target_"
    place = f"At the config key {dotted((*path, field))!r}"
    name = arguments.pop(field)
    partial = arguments.pop("_partial_", False)
    recursive = arguments.pop("_recursive_", True)
    arguments.pop("_convert_", None)  # containers are always plain here
    try:
        target = import_object(name) if isinstance(name, str) else name
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from error.__cause__
    if not callable(target):
        raise ConfigError(f"{place}: {name!r} is not a class or function.")
    for key in arguments:
        if key not in extra:
            arguments[key] = _argument(arguments[key], field, (*path, key), recursive)
    positional = arguments.pop("_args_", ())
    if not isinstance(positional, list | tuple):
        raise ConfigError(f"{place}: `_args_` takes a list, not {positional!r}.")
    try:
        if partial:
            return functools.partial(target, *positional, **arguments)
        return target(*positional, **arguments)
    except (TypeError, ValueError) as error:  # others, such as out of memory, keep their type
        hide_settings(arguments)  # which tells the message what not to quote
        raise ConfigError(
            f"{place}: calling {name} failed with {type(error).__name__}: {error}"
            + _misspelling(target, arguments, error)
        ) from error


def _argument(value: Any, field: str, path: KeyPath, recursive: bool) -> object:
    """A copy of the containers in `value`, which the callee may change, with specs built."""
    if isinstance(value, Mapping):
        name = value.get(field)
        # `type: cosine` is an ordinary argument far more often than it is a class.
        names_code = callable(name) or (isinstance(name, str) and "." in name.replace(":", "."))
        if recursive and ("_target_" in value or names_code):
            return _call(value, field, path, {})
        items = {k: _argument(item, field, (*path, k), recursive) for k, item in value.items()}
        return Config(items) if isinstance(value, Config) else items
    if type(value) in (list, tuple):
        return type(value)(_argument(v, field, (*path, i), recursive) for i, v in enumerate(value))
    return value


def _misspelling(target: Any, arguments: Mapping[str, object], error: Exception) -> str:
    try:
        known = inspect.signature(target).parameters
    except (TypeError, ValueError):
        return ""
    wrong = [key for key in arguments if key not in known and repr(key) in str(error)]
    hint = did_you_mean(str(wrong[0]), known) if wrong else ""
    return f".{hint}" if hint else ""
