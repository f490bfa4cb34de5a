"""Helpers for nested dicts. None changes its argument."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, get_args

from steadyrun._nested import KeyPath, Tree, is_sequence, same
from steadyrun.config._config import Config


def flatten(
    tree: Mapping[Any, object], sep: str = ".", prefix: str = "", exclude: Iterable[str] = ()
) -> dict[str, Any]:
    """One flat dict, whose keys are the paths to the leaves. Lists and empty dicts are leaves.

    `exclude` holds dotted paths or globs, whatever `sep` and `prefix` are. Two paths that
    give the same key are a ValueError.

    >>> tree = {"engine": {"workers": 8, "seed": 1}, "task": {"workers": 2}}
    >>> flatten(tree, exclude=["engine.workers"])
    {'engine.seed': 1, 'task.workers': 2}
    >>> flatten(tree, sep="/", prefix="cfg", exclude=["*.workers"])
    {'cfg/engine/seed': 1}
    """
    _require_mapping(tree, "tree")
    patterns = [exclude] if isinstance(exclude, str) else list(exclude)
    start = prefix.removesuffix(sep) + sep if prefix else ""
    flat: dict[str, object] = {}
    origins: dict[str, KeyPath] = {}

    def visit(branch: Mapping[Any, object], parents: KeyPath) -> None:
        for key, value in branch.items():
            path = (*parents, key)
            name = dotted(path)
            if any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns):
                continue
            if isinstance(value, Mapping) and value:
                visit(value, path)
                continue
            name = start + sep.join(map(str, path))
            if name in flat:
                raise ValueError(
                    f"The paths {list(origins[name])} and {list(path)} both flatten to {name!r}. "
                    "Rename one, or choose another `sep`."
                )
            flat[name], origins[name] = value, path

    visit(tree, ())
    return flat


def unflatten(flat: Mapping[str, object], sep: str = ".") -> dict[str, Any]:
    """The inverse of `flatten`. A key that is both a leaf and a branch is a ValueError.

    >>> unflatten({"optim.lr": 0.1, "optim.name": "sgd", "epochs": 3})
    {'optim': {'lr': 0.1, 'name': 'sgd'}, 'epochs': 3}
    """
    _require_mapping(flat, "flat")
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        *parents, last = name.split(sep) if isinstance(name, str) else [name]
        branch = tree
        for depth, key in enumerate(parents, 1):
            if (parent := sep.join(parents[:depth])) in flat:
                raise ValueError(
                    f"{parent!r} has a value, so it cannot also hold {name!r}. "
                    "Rename one, or choose another `sep`."
                )
            branch = branch.setdefault(key, {})
        branch[last] = value
    return tree


def diff(custom: Mapping[Any, Any], default: Mapping[Any, Any]) -> dict[Any, Any]:
    """The items of `custom` that `default` lacks or holds another value for, still nested.

    Lists are compared whole. NaN equals NaN, a tuple equals the list and 1 equals 1.0, but
    True differs from 1. For what `custom` lacks, swap the arguments.

    >>> diff({"hi": 3, "bla": {"a": 2, "b": 2}}, {"hi": 2, "bla": {"a": 1, "b": 2}})
    {'hi': 3, 'bla': {'a': 2}}
    """
    _require_mapping(custom, "custom")
    _require_mapping(default, "default")
    changed = {}
    for key, value in custom.items():
        if isinstance(value, Mapping) and isinstance(default.get(key), Mapping):
            if inner := diff(value, default[key]):
                changed[key] = inner
        elif key not in default or not same(value, default[key]):
            changed[key] = value
    return changed


def sort_keys(tree: object) -> Any:
    """A copy with the keys in order at every depth: numbers, then text, then the rest.

    >>> sort_keys({"b": [{"y": 1, "x": 2}], 10: 0, "a": 0, 9: 0})
    {9: 0, 10: 0, 'a': 0, 'b': [{'x': 2, 'y': 1}]}
    """
    if isinstance(tree, Mapping):
        tree = _like(tree, {key: tree[key] for key in sorted(tree, key=mixed_order)})
    return _map_children(tree, sort_keys)


def convert(tree: object, source_type: type | tuple[type, ...], to: Callable[[Any], Any]) -> Any:
    """A copy in which `to(value)` replaces each value of `source_type`, at every depth.

    Keys stay as they are, and a bool does not count as an int.

    >>> convert({"sizes": [1, {"n": 2}], "amp": True}, int, float)
    {'sizes': [1.0, {'n': 2.0}], 'amp': True}
    """
    types = source_type if isinstance(source_type, tuple) else (source_type,)
    if isinstance(tree, bool):
        members = (member for kind in types for member in get_args(kind) or [kind])  # int | float
        types = tuple(kind for kind in members if kind is not int)
    copy = _map_children(tree, lambda child: convert(child, source_type, to))
    return to(copy) if isinstance(tree, types) else copy


def merge(base: Tree, top: Tree) -> Tree:
    """`top` laid over `base`: dicts are merged, and all else is replaced."""
    merged = dict(base)
    for key, value in top.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both else value
    return merged


def leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """As `flatten`, which would refuse a config that has both `a.b` and `a: {b: ...}`."""
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def dotted(path: Iterable[object]) -> str:
    return ".".join(map(str, path))


def mixed_order(value: object) -> tuple[int, Any]:
    """A sort key under which values of any types can be compared."""
    if isinstance(value, int | float) and value == value:
        return 0, value
    return (1, value) if isinstance(value, str) else (2, repr(value))


def _map_children(tree: Any, change: Callable[[Any], object]) -> object:
    if isinstance(tree, Mapping):
        return _like(tree, {key: change(value) for key, value in tree.items()})
    if isinstance(tree, tuple):
        return getattr(type(tree), "_make", tuple)(map(change, tree))
    return [change(item) for item in tree] if is_sequence(tree) else tree


def _like(original: Mapping[Any, object], items: Tree) -> Tree:
    return Config(items) if isinstance(original, Config) else items


def _require_mapping(value: object, name: str) -> None:
    if not isinstance(value, Mapping):
        raise TypeError(
            f"`{name}` must be a mapping, not {type(value).__name__}. "
            "config.to_plain makes one from a dataclass or a Namespace."
        )
