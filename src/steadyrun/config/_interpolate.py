"""Resolving `${...}` with OmegaConf, within the limits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from steadyrun.config._limits import MAX_CHARACTERS, MAX_INTERPOLATIONS, TOO_LARGE, expand
from steadyrun.config._plain import plain
from steadyrun.config._scalars import Verbatim, is_interpolation, is_required
from steadyrun.config._trees import convert, dotted
from steadyrun.errors import ConfigError

KeyPath = tuple[Any, ...]


def interpolate(tree: dict[Any, Any], source: str) -> dict[Any, Any]:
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
    resolved: dict[Any, Any] = expand(_Resolver(source).resolve(tree), source)
    return resolved


def _texts(tree: Any, path: KeyPath) -> Iterator[tuple[KeyPath, str]]:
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
        # By id. Each entry holds on to its node, so that no id is used twice.
        self.references: dict[int, tuple[Any, Any]] = {}
        self.containers: dict[int, tuple[Any, Any]] = {}

    def resolve(self, tree: dict[Any, Any]) -> Any:
        hidden = convert(tree, Verbatim, _Opaque)
        try:
            root = self.omegaconf.OmegaConf.create(hidden, flags={"allow_objects": True})
        except Exception as error:
            raise self.error(getattr(error, "full_key", ""), error) from None
        self.meter(root, hidden)
        return self.read(root, ())

    def meter(self, container: Any, tree: Any) -> None:
        """Makes our own containers resolve each reference once, and count what it yields.

        OmegaConf has no limit and no cache, so ten short lines that each refer ten times to
        the one before would take hours. Every reference goes through this private method.
        """
        name = "_maybe_resolve_interpolation"
        vars(container)[name] = self.metered(getattr(container, name))
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            if isinstance(value, dict | list):
                self.meter(container[key], value)

    def metered(self, resolve: Callable[..., Any]) -> Callable[..., Any]:
        def resolve_once(*, value: Any, **arguments: Any) -> Any:
            if id(value) in self.references:
                result = self.references[id(value)][1]
            elif (result := resolve(value=value, **arguments)) is not None:
                self.references[id(value)] = value, result
            self.characters += len(str(result))
            if self.characters > MAX_CHARACTERS:
                raise ConfigError(TOO_LARGE)
            return result

        return resolve_once

    def read(self, value: Any, path: KeyPath) -> Any:
        """Plain data, in which a container that is referred to twice is shared."""
        if isinstance(value, _Opaque):
            return value.text
        if not self.omegaconf.OmegaConf.is_config(value):
            return value if isinstance(value, bytes) else plain(value, path)
        if id(value) not in self.containers:
            is_dict = isinstance(value, self.omegaconf.DictConfig)
            copy: Any = {} if is_dict else [None] * len(value)
            self.containers[id(value)] = value, copy
            for key in value if is_dict else range(len(value)):
                try:
                    copy[key] = self.read(value[key], (*path, key))
                except self.omegaconf.MissingMandatoryValue:
                    copy[key] = "???"
                except ConfigError:
                    raise
                except Exception as error:  # resolvers are other people's code
                    raise self.error(dotted((*path, key)), error) from None
        return self.containers[id(value)][1]

    def error(self, key: str, error: Exception) -> ConfigError:
        if self.characters > MAX_CHARACTERS:
            return ConfigError(f"{self.source}: at {key!r}, {TOO_LARGE}")
        cause = str(error).partition("\n")[0].rstrip(".")
        if "RecursionError" in cause or isinstance(error, RecursionError):
            cause = "its references form a cycle, or too long a chain"
        return ConfigError(
            f"{self.source}: cannot resolve {key!r}: {cause}. Correct it, write \\${{ for a "
            "literal ${, or load with resolve=False to keep interpolations as text."
        )
