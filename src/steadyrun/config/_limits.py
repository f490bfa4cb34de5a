"""Limits far above real use, so that a runaway file is refused before it fills the memory."""

from __future__ import annotations

from typing import Any, TypeVar

from steadyrun.errors import ConfigError

T = TypeVar("T")

MAX_BYTES = 10_000_000
MAX_CHARACTERS = 50_000_000
MAX_DEPTH = 100
MAX_FILES = 200
MAX_INTERPOLATIONS = 20_000
MAX_VALUES = 1_000_000

TOO_DEEP = f"values are nested over {MAX_DEPTH} levels deep, or hold themselves. Flatten them."
TOO_LARGE = (
    f"the config expands past the limit of {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters. "
    "Look for aliases or interpolations that multiply, and keep bulk data in a file of its own."
)


def expand(tree: T, source: str) -> T:
    """A copy within the limits, in which no two places share a dict or list as aliases do."""
    values = characters = 0

    def copy(value: object, depth: int) -> Any:
        nonlocal values, characters
        values += 1
        if isinstance(value, str | bytes):
            characters += len(value)
        if values > MAX_VALUES or characters > MAX_CHARACTERS:
            raise ConfigError(f"{source}: {TOO_LARGE}")
        if depth > MAX_DEPTH:
            raise ConfigError(f"{source}: {TOO_DEEP}")
        if isinstance(value, dict):
            characters += sum(len(key) for key in value if isinstance(key, str))
            return {key: copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [copy(item, depth + 1) for item in value]
        return value

    expanded: T = copy(tree, 0)
    return expanded
