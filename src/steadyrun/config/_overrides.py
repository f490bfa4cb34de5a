"""Applying `key=value` overrides, and writing them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from steadyrun._nested import KeyPath, Tree
from steadyrun._wording import did_you_mean
from steadyrun.config._files import base_keys
from steadyrun.config._limits import MAX_DEPTH, TOO_DEEP, expand
from steadyrun.config._plain import plain
from steadyrun.config._scalars import is_interpolation
from steadyrun.config._trees import dotted
from steadyrun.config._typed import SWITCHES, Word, fit, read_swept, read_typed
from steadyrun.errors import ConfigError

Overrides = Iterable[str] | Mapping[Any, Any]

# A sweep lists its own arguments here, one a line. They keep the types that its file gave them,
# with no ++ or tag, which a script that parses them itself would not understand.
SWEPT_VARIABLE = "STEADYRUN_SWEPT"

_REFERENCE = re.compile(r"\$\{(\.*)(\w[\w.\[\]-]*)\}")  # leading dots make it relative


class UnknownKeyError(ConfigError):
    """An override names a key that the config does not have."""


def apply_overrides(tree: Tree, overrides: Overrides) -> Tree:
    """A copy of `tree` with the overrides applied, in order."""
    tree = expand(tree, "The config")
    if isinstance(overrides, Mapping):
        _merge(tree, (), plain(overrides, resolve=False), "", from_python=True)
    else:
        words = list(reversed(as_words(overrides)))
        while words:
            _apply_next(tree, words)
    if keys := base_keys(tree):
        raise ConfigError(
            f"An override cannot include a file, since `{keys[0]}` is read before the overrides. "
            f"Load a file that names both in its `{keys[0]}`."
        )
    return expand(tree, "The overrides")


def as_words(overrides: Iterable[str]) -> list[str]:
    if isinstance(overrides, str):
        return [overrides]
    words = list(overrides) if isinstance(overrides, Iterable) else [overrides]
    for word in words:
        if not isinstance(word, str):
            raise TypeError(f"Overrides are 'key=value' strings or one mapping, not {word!r}.")
    return words


def format_override(key: str, value: object) -> str:
    """The override that sets `key` to `value`, if that has the type of what it replaces."""
    from steadyrun.config._save import inline, mark

    value = mark(plain(value, (key,)))
    text = inline(value)
    if isinstance(value, dict):
        text = f"!!map {text}"  # untagged, it would be merged into the old mapping
    elif text == value and not re.fullmatch(r"[\w./][\w./-]*", text):
        text = "'" + text.replace("'", "''") + "'"
    return f"{key}={text}"


def _apply_next(tree: Tree, words: list[str]) -> None:
    """Applies the override at the end of `words`, and removes the one or two words it takes."""
    word = words.pop()
    if word == "--":
        return
    key, equals, text = word.removeprefix("--").partition("=")
    if not key.strip(" +") or not (equals or word.startswith("--")):
        raise ConfigError(
            f"Cannot read the override {word!r}. Write key=value, with no space around the =, "
            "and put a value that holds spaces in quotes."
        )
    setting = _Setting(tree, (), key.strip(), "")
    current = setting.template()
    if not equals:
        following = words[-1] if words else "--"
        if (
            isinstance(current, bool)
            and following.lower() not in SWITCHES
            and (following.startswith("--") or "=" in following)
        ):
            text = "true"
        elif following.startswith("--"):
            raise ConfigError(f"The override {word!r} has no value. Write {word}=VALUE.")
        else:
            text = words.pop()
    is_swept = word in os.environ.get(SWEPT_VARIABLE, "").split("\n")
    value = (read_swept if is_swept else read_typed)(text, current, setting.name)
    tagged = text.startswith("!!") and not isinstance(value, Word)
    setting.assign(value, None if tagged else current, from_python=False)


def _merge(tree: Tree, path: KeyPath, items: Tree, mode: str, from_python: bool) -> None:
    for key, value in items.items():
        setting = _Setting(tree, path, key, mode)
        current = setting.template()
        if from_python and isinstance(value, str) and isinstance(current, int | float):
            value = Word(value)  # so that "off" cannot end up as a truthy string
        setting.assign(value, current, from_python)


class _Setting:
    """The place that an override's key names, below the keys in `path`."""

    def __init__(self, tree: Tree, path: KeyPath, key: Any, mode: str) -> None:
        self.tree = tree
        self.path = path
        self.parent: Any = tree
        for step in path:
            self.parent = self.parent[step]
        self.mode = mode  # "+" may add keys, and "++" also ignores what is there
        parts = [key]
        if isinstance(key, str) and not (isinstance(self.parent, dict) and key in self.parent):
            self.mode = key[: len(key) - len(key.lstrip("+"))][:2] or mode
            parts = re.sub(r"\[(-?\w+)\]", r".\1", key.lstrip("+")).split(".")
        self.name = dotted((*path, *parts))
        if len(path) + len(parts) > MAX_DEPTH:
            raise ConfigError(f"The override of {self.name[:40]!r}: {TOO_DEEP}")
        while True:
            self.key, parts = self._step(parts)
            self.path = (*self.path, self.key)
            if not parts:
                break
            if self.mode and self.parent[self.key] is None:
                self.parent[self.key] = {}
            self.parent = self.parent[self.key]

    def _step(self, parts: list[Any]) -> tuple[object, list[object]]:
        """The key in `parent` that the first parts name, added if allowed, and the other parts."""
        parent, first = self.parent, parts[0]
        if isinstance(parent, list):
            index = int(first) if re.fullmatch(r"-?[0-9]{1,9}", str(first)) else None
            if self.mode and index == len(parent):
                parent.append(None)
            if index is None or not -len(parent) <= index < len(parent):
                raise UnknownKeyError(
                    f"Cannot set {self.name!r}: {dotted(self.path)!r} is a list of {len(parent)}, "
                    f"counted from 0. To append, write +{dotted(self.path)}.{len(parent)}=VALUE."
                )
            return index, parts[1:]
        if not isinstance(parent, dict):
            if parent is None:
                raise self._unknown()
            raise ConfigError(
                f"Cannot set {self.name!r}: {dotted(self.path)!r} is {parent!r}, which holds no "
                f"keys. To replace it, write ++{dotted(self.path)}=VALUE."
            )
        names = {str(key): key for key in parent}
        for count in range(len(parts), 0, -1):  # a key may itself hold dots
            name = dotted(parts[:count])
            for spelling in (name, name.replace("-", "_")):  # --batch-size, as argparse has it
                if spelling in names:
                    return names[spelling], parts[count:]
        if first == "":
            raise ConfigError(f"The override key {self.name!r} has an empty part. Remove the dot.")
        if not self.mode:
            raise self._unknown()
        parent[first] = None
        return first, parts[1:]

    def _unknown(self) -> UnknownKeyError:
        known = list(_names(self.tree, ""))
        # `lr` for `optim.lr` is a likelier slip than any misspelling.
        nested = [name for name in known if name.endswith(f".{self.name}")]
        hint = f" Did you mean {nested[0]!r}?" if nested else did_you_mean(self.name, known)
        return UnknownKeyError(
            f"The config has no key {self.name!r}.{hint} To add it, write +{self.name}=VALUE."
        )

    def template(self) -> object:
        """The value whose type the override follows: for `${other}`, that of `other`."""
        if self.mode == "++":
            return None
        setting = self
        for _ in range(MAX_DEPTH):  # references may form a cycle
            if (target := setting._target()) is None:
                break
            setting = target
        return setting.parent[setting.key]

    def _target(self) -> _Setting | None:
        """The setting that this one's value refers to, if it is a plain reference to one."""
        value = self.parent[self.key]
        if not is_interpolation(value) or not (reference := _REFERENCE.fullmatch(value)):
            return None
        levels_up, key = len(reference[1]), reference[2]
        if levels_up > len(self.path):
            return None
        try:
            return _Setting(self.tree, self.path[:-levels_up] if levels_up else (), key, "")
        except ConfigError:
            return None

    def assign(self, value: object, current: object, from_python: bool) -> None:
        there = self.parent[self.key]
        if isinstance(value, dict) and isinstance(current, dict) and there is current:
            _merge(self.tree, self.path, value, self.mode, from_python)
        else:
            self.parent[self.key] = fit(value, current, self.name)


def _names(tree: Tree, prefix: str) -> Iterator[str]:
    for key, value in tree.items():
        yield f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _names(value, f"{prefix}{key}.")
