"""Resolving `${...}` with OmegaConf, within the limits."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from steadyrun._nested import KeyPath, Tree
from steadyrun.config._limits import MAX_CHARACTERS, MAX_INTERPOLATIONS, TOO_LARGE, expand
from steadyrun.config._plain import plain
from steadyrun.config._scalars import Verbatim, is_interpolation, is_required, is_special
from steadyrun.config._trees import convert, dotted
from steadyrun.errors import ConfigError

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w\[][\w.\[\]-]*)\s*[,}]")


def interpolate(tree: Tree, source: str) -> Tree:
    """`tree` with its interpolations resolved. A value that is still `???` is refused."""
    texts = list(_texts(tree, ()))
    # In Hydra's `defaults` list, ??? asks for a config group, which is not ours to give.
    unset = [
        dotted(path)
        for path, text in texts
        if is_required(text) and not (path[0] == "defaults" and type(tree["defaults"]) is list)
    ]
    if unset:
        raise ConfigError(
            f"{source}: no value was given for {', '.join(unset)}, marked ??? as required. "
            f"Pass {unset[0]}=VALUE, or load with resolve=False."
        )
    count = sum(text.count("${") for _, text in texts if is_interpolation(text))
    if count > MAX_INTERPOLATIONS:
        raise ConfigError(f"{source}: over the limit of {MAX_INTERPOLATIONS:,} interpolations.")
    if not count:
        return tree
    resolved: Tree = expand(_Resolver(source).resolve(tree), source)
    return resolved


def _texts(tree: object, path: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    if isinstance(tree, str):
        yield path, tree
    elif isinstance(tree, dict | list):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _texts(value, (*path, key))


class _Opaque:
    """Verbatim text, in a form that OmegaConf passes along without looking inside."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


class _Resolver:
    def __init__(self, source: str) -> None:
        import omegaconf

        self.omegaconf = omegaconf
        self.source = source
        self.characters = 0
        # By id. Each entry holds on to its container, so that no id is used twice.
        self.places: dict[int, tuple[list[Any], Any]] = {}  # the way from the root, and the source
        self.copies: dict[int, tuple[Any, Any]] = {}
        self.begun: set[tuple[int, object]] = set()

    def resolve(self, tree: Tree) -> Any:
        hidden = convert(tree, Verbatim, _Opaque)
        try:
            root = self.omegaconf.OmegaConf.create(hidden, flags={"allow_objects": True})
        except Exception as error:
            raise self.error(getattr(error, "full_key", ""), error) from None
        self.note_places([root], hidden)
        return self.read(root, ())

    def note_places(self, way: list[Any], tree: Any) -> None:
        self.places[id(way[-1])] = way, tree
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            if isinstance(value, dict | list):
                self.note_places([*way, way[-1][key]], value)

    def get(self, container: Any, key: object) -> Any:
        """`container[key]`, resolved after what it refers to, and then stored in its place.

        OmegaConf has no limit and no cache, so ten short lines that each refer ten times to
        the one before would take hours.
        """
        way, tree = self.places.get(id(container), ([], None))  # a resolver may have made it
        if not way or not is_interpolation(tree[key]) or (id(container), key) in self.begun:
            return container[key]
        self.begun.add((id(container), key))
        for dots, name in _REFERENCE.findall(tree[key]):
            self.characters += len(str(self.follow(way[-min(len(dots), len(way))], name)))
            if self.characters > MAX_CHARACTERS:
                raise ConfigError(f"{self.source}: at {key!r}, {TOO_LARGE}")
        value = container[key]
        if isinstance(value, str | int | float | None):
            container[key] = _Opaque(str(value)) if is_special(str(value)) else value
        return value

    def follow(self, value: object, name: str) -> Any:
        """What `name` leads to from `value`. If there is nothing, OmegaConf is left to say so."""
        for part in re.findall(r"[\w-]+", name):
            tree = self.places.get(id(value), ([], {}))[1]
            key = int(part) if isinstance(tree, list) and part.isdecimal() else part
            if key not in (range(len(tree)) if isinstance(tree, list) else tree):
                return ""
            value = self.get(value, key)
        return value

    def read(self, value: Any, path: KeyPath) -> Any:
        """Plain data, in which a container that is referred to twice is shared."""
        if isinstance(value, _Opaque):
            return value.text
        if not self.omegaconf.OmegaConf.is_config(value):
            return value if isinstance(value, bytes) else plain(value, path)
        if id(value) not in self.copies:
            is_dict = isinstance(value, self.omegaconf.DictConfig)
            copy: Any = {} if is_dict else [None] * len(value)
            self.copies[id(value)] = value, copy
            for key in value if is_dict else range(len(value)):
                try:
                    copy[key] = self.read(self.get(value, key), (*path, key))
                except self.omegaconf.MissingMandatoryValue:
                    copy[key] = "???"
                except ConfigError:
                    raise
                except Exception as error:  # resolvers are other people's code
                    raise self.error(dotted((*path, key)), error) from None
        return self.copies[id(value)][1]

    def error(self, key: str, error: Exception) -> ConfigError:
        cause = str(error).partition("\n")[0].rstrip(".")
        if "RecursionError" in cause or isinstance(error, RecursionError):
            cause = "its references form a cycle, or too long a chain"
        return ConfigError(
            f"{self.source}: cannot resolve {key!r}: {cause}. Correct it, write \\${{ for a "
            "literal ${, or load with resolve=False to keep interpolations as text."
        )
