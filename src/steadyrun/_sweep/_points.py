"""A point of a sweep: its settings, the arguments that pass them, and the name of its folder.

Users' finished runs are found by these names, so the rule that makes them can never change.
"""

from __future__ import annotations

import hashlib
import json
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from steadyrun._nested import same
from steadyrun._secrets import hide_data, hide_settings, is_secret
from steadyrun.config import convert, format_override, inline, leaves, mark

_LONGEST_NAME = 160  # bytes; a file system allows 255
_LONGEST_VALUE = 40  # characters of one value in a name
# Fixed ranges, less spaces and controls, because what \w matches changes with Python's version.
_LEGIBLE = re.compile(
    r"[A-Za-z0-9_.+\-\xae-\u061b\u061d-\u167f\u1681-\u1fff\u2070-\u2fff\u3001-\ud7ff"
    r"\uf900-\ufdcf\uff00-\uffef\U00010000-\U0001fbff\U00020000-\U0002fa1f]+"
)
_PLAIN_KEY = re.compile(r"[a-z0-9_][a-z0-9_.-]*")
_PLAIN_TEXT = re.compile(r"(?!(true|false|null|nan|inf)$)[a-z]([a-z0-9_.-]*[a-z0-9_])?")


@dataclass(frozen=True)
class Spelt:
    """A word that is passed on as it was typed, because only the script's config can settle it.

    `no` is text to a language and false to a switch; `1e4` is an int to a count.
    """

    word: str
    value: str | float


class Leaf(NamedTuple):
    """One dotted key with its value, as far as they go into a point's identity."""

    key: str
    label: str
    digest: bytes
    label_is_exact: bool


class Setting:
    """One `key=value` argument. The work is done here, once, not for each point that shares it."""

    def __init__(self, prefix: str, key: str, value: Any) -> None:
        self.key = key
        self.argument = _argument(prefix + key, value)
        hidden = _hidden(key, value)
        self.is_secret = not same(hidden, value)
        self.value = _settled(hidden)
        self.shown = _argument(prefix + key, hidden) if self.is_secret else self.argument
        self.leaves = _leaves(key, self.value)
        self.open_leaves = _leaves(key, _settled(value)) if self.is_secret else self.leaves


class Point(NamedTuple):
    name: str
    settings: tuple[Setting, ...]

    @classmethod
    def of(cls, settings: tuple[Setting, ...]) -> Point:
        return cls(_name(sorted(leaf for each in settings for leaf in each.leaves)), settings)

    @property
    def arguments(self) -> list[str]:
        """For the script alone."""
        return [setting.argument for setting in self.settings]

    @property
    def shown(self) -> list[str]:
        return [setting.shown for setting in self.settings]

    @property
    def open_name(self) -> str | None:
        """The name with its secrets in it, by which format 1 knew the point."""
        if not any(setting.is_secret for setting in self.settings):
            return None
        return _name(sorted(leaf for each in self.settings for leaf in each.open_leaves))


def _hidden(key: str, value: object) -> object:
    if isinstance(value, str | list | dict) or is_secret(key, value):
        return hide_data(hide_settings({key: value}).popitem()[1])
    return value


def _settled(value: object) -> object:
    return convert(value, Spelt, lambda spelt: spelt.value)


def _argument(key: str, value: object) -> str:
    if isinstance(value, str) or value == {}:
        return format_override(key, value)
    return f"{key}={_written(value)}"


def _written(value: object) -> str:
    if isinstance(value, Spelt):
        return value.word
    if isinstance(value, list):
        return f"[{', '.join(map(_written, value))}]"
    if isinstance(value, dict):  # untagged, so that it is merged and its keys are checked
        return "{" + ", ".join(f"{_written(k)}: {_written(v)}" for k, v in value.items()) + "}"
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return repr(value)
    return inline(mark(value))


def _leaves(key: str, value: object) -> list[Leaf]:
    return [_leaf(*pair) for pair in leaves({key: value})]


def _leaf(key: str, value: object) -> Leaf:
    value = _canonical(value)
    exact = json.dumps(value)
    if isinstance(value, str):
        shown, is_exact = value, bool(_PLAIN_TEXT.fullmatch(value))
    elif isinstance(value, list | dict):
        shown, is_exact = json.dumps(value, ensure_ascii=False), False
    else:
        shown, is_exact = str(value) if isinstance(value, float) else exact, True
    is_exact = is_exact and len(shown) <= _LONGEST_VALUE and bool(_PLAIN_KEY.fullmatch(key))
    label = f"{_legible(key)[:_LONGEST_NAME]}={_legible(shown)[:_LONGEST_VALUE]}"
    return Leaf(key, label, hashlib.sha256((json.dumps(key) + exact).encode()).digest(), is_exact)


def _canonical(value: Any) -> object:
    """The same for `1`, `1.0` and `1e0`, and for a mapping in any order."""
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _canonical(value[key]) for key in sorted(value, key=str)}
    # Past 1e22, a float is not the whole number that it spells.
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= 1e22
    return int(value) if is_whole else value


def _legible(text: str) -> str:
    return "_".join(_LEGIBLE.findall(text))


def _name(leaves: list[Leaf]) -> str:
    """`lr=0.1,seed=0`; with a hash after it if other settings could look the same.

    Capitals count as such a case, because some file systems ignore them.
    """
    name = ",".join([leaf.label for leaf in leaves]).encode()
    if len(name) <= _LONGEST_NAME and all(leaf.label_is_exact for leaf in leaves):
        return name.decode() or "defaults"
    digest = hashlib.sha256(b"".join([leaf.digest for leaf in leaves])).hexdigest()
    start = name[:_LONGEST_NAME].decode(errors="ignore").lstrip(".-")  # not hidden, and no flag
    return f"{start},{digest[:12]}"
