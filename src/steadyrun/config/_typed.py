"""What the text of an override means, given the value that it replaces."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from steadyrun.config._scalars import BOOLEANS, is_interpolation, is_required, read_word
from steadyrun.config._trees import convert
from steadyrun.errors import ConfigError

SWITCHES = {**BOOLEANS, "1": True, "0": False}
AMBIGUOUS = ("yes", "no", "on", "off")  # a switch to some settings, and text to others
_QUOTED = re.compile(r"'([^']|'')*'|" + r'"([^"\\]|\\.)*"', re.DOTALL)  # exactly one YAML string


class Word(str):
    """Text typed without quotes, whose meaning depends on the setting that it lands on."""

    __slots__ = ()


class SweptWord(Word):
    """A word from a sweep file, where text is quoted if need be: `16` is never meant as "16"."""

    __slots__ = ()


def read_swept(text: str, current: object, name: str) -> object:
    """As `read_typed`, for a value whose type the sweep file has settled already."""
    if isinstance(current, bool):
        return read_typed(text, current, name)
    return convert(read_typed(text, None, name), Word, SweptWord)


def read_typed(text: str, current: object, name: str) -> object:
    """The structure of `text`, with each unquoted part left as a `Word` for `fit`."""
    word = text.strip()
    if isinstance(current, bool) and not word.startswith("!!"):
        return Word(word.strip("'\""))  # 'off' in quotes would otherwise be truthy text
    if word.startswith("!!") or _QUOTED.fullmatch(word):
        with suppress(ConfigError):
            return _parse(word, name)
    if is_text(current) or word in ("null", "None"):
        return Word(text)
    if word.startswith(("[", "{")):
        return _parse(word, name)
    if isinstance(current, list) and "${" not in word:
        items = word[1:-1] if word.startswith("(") and word.endswith(")") else word
        return _parse(f"[{items}]", name)
    return Word(text)


def _parse(text: str, name: str) -> object:
    from steadyrun.config._yaml import parse_yaml

    return parse_yaml(text, f"The override of {name!r}", Word)


def is_text(value: Any) -> bool:
    if is_interpolation(value) and re.fullmatch(r"\$\{([^{}]|\{[^{}]*\})*\}", value):
        return False  # it may stand for anything
    return isinstance(value, str) and not is_required(value)


def fit(value: object, current: object, name: str) -> Any:
    """`value` with the meaning of its words settled, to follow the type of `current`."""
    if isinstance(value, SweptWord) and is_text(current) and value.lower() not in AMBIGUOUS:
        return _guess(str(value))
    if isinstance(value, Word):
        return _fit_word(str(value), current, name)
    if isinstance(value, list) and isinstance(current, list) and current:
        if all(map(is_text, current)):
            return [fit(item, current[0], name) for item in value]
        if all(type(item) is float for item in current):
            return [fit(_untyped(item), 0.0, name) for item in value]
    if type(value) is int and type(current) is float and abs(value) <= 2**53:
        return float(value)
    return _untyped(value)


def _untyped(value: object) -> object:
    return convert(value, Word, lambda word: _guess(str(word)))


def _guess(text: str) -> object:
    word = text.strip()
    if word == "None":
        return None
    if re.fullmatch(r"[-+]?\.[0-9]+([eE][-+]?[0-9]+)?", word):
        return float(word)
    value = read_word(word)
    return text if isinstance(value, str) or word in ("", "~") else value


def _fit_word(text: str, current: object, name: str) -> object:
    word = text.strip()
    if is_text(current):
        return None if word == "null" else text
    value = _guess(text)
    if current is None or isinstance(current, str) or value is None or "${" in word:
        return value
    if isinstance(current, bool):
        if word.lower() in SWITCHES:
            return SWITCHES[word.lower()]
        expected = "true or false (or on, off, yes, no, 1, 0)"
    elif isinstance(current, int | float):
        if re.fullmatch(r"[-+]?(inf|infinity|nan)", word.lower()):
            return float(word)
        if type(value) is float and type(current) is int and "e" in word.lower():
            # steps=1e6 is a count, but 1.0 may be a fraction where 1 is a count.
            return int(value) if value.is_integer() and abs(value) <= 2**53 else value
        if type(value) in (int, float):
            return fit(value, current, name)
        expected = "a number"
    elif isinstance(current, dict):
        expected = f"a mapping, or one of its keys as in {name}.KEY=VALUE"
    else:
        expected = "a list, as in [1, 2]"
    shown = "" if isinstance(current, dict | list) else f" (now {current!r})"
    raise ConfigError(
        f"The setting {name!r}{shown} takes {expected}, not {text!r}. "
        f"To change its type, write ++{name}=VALUE."
    )
