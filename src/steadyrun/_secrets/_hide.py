"""Hiding a secret where its name marks it, and wherever else its value turns up."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus, unquote

from steadyrun._nested import map_atoms
from steadyrun._secrets._names import holds_secrets, is_secret
from steadyrun._secrets._text import secret_spans

T = TypeVar("T")

HIDDEN = "***"
_SHORTEST = 6  # a shorter one, such as `none` or `test`, is hidden only under its own name
_ARGUMENT = re.compile(r"(?s)([-+]*[\w.-]+)=(.*)")

_met: set[str] = set()  # in this process's configs and commands


def hide(text: str) -> str:
    """`text` without the secrets that it shows as such, or that this process has met."""
    return _without(text, _spellings({*_met, *_around()}))


def hide_data(tree: T) -> T:
    """`hide` for each text in plain data."""
    values = _spellings({*_met, *_around()})
    return _map_text(tree, lambda text: _without(text, values))


def hide_known(tree: T) -> T:
    """As `hide_data`, but only for what has a secret that this process has met."""
    if not (values := _spellings({*_met, *_around()})):
        return tree
    found = re.compile("|".join(map(re.escape, filter(_is_distinctive, values))) or "(?!)").search
    return _map_text(tree, lambda text: _without(text, values) if found(text) else text)


def hide_settings(tree: T) -> T:
    """A copy of plain data that stays the same when a secret is replaced by another.

    So it goes by the tree, the environment and the command line, and not by earlier configs.
    """
    found: set[str] = set()
    tree = _by_name(tree, "", found)
    _met.update(found)
    values = _spellings(found | _around())
    # A user named `postgres` stays one when the password no longer is.
    plain = {value for value in found if not _is_distinctive(value)}
    return _map_text(tree, lambda text: text if text in plain else _without(text, values))


def hide_command(words: Sequence[str]) -> list[str]:
    found: set[str] = set()
    hidden = list(_by_flag(words, found))
    _met.update(found)
    return hide_data(hidden)


def hide_in_tracebacks() -> None:
    """Also in that of an uncaught error, which a sweep, a check or Slurm would keep."""
    if (_met or _around()) and not isinstance(sys.excepthook, _Hook):
        sys.excepthook = _Hook(sys.excepthook)


class _Hook:
    def __init__(self, inner: Callable[..., object]) -> None:
        self._inner = inner

    def __call__(self, *error: Any) -> None:
        import traceback

        plain = "".join(traceback.format_exception(*error))
        if hide(plain) == plain:
            self._inner(*error)
            return
        with contextlib.redirect_stderr(io.StringIO()) as said:
            self._inner(*error)
        sys.stderr.write(hide(said.getvalue()))


def _by_name(value: object, name: str, found: set[str], *, within: bool = False) -> Any:
    if isinstance(value, dict):
        within = within or holds_secrets(name)
        if value.keys() == {"name", "value"}:  # a variable or a header, as Kubernetes lists them
            value = value | {"value": _by_name(value["value"], str(value["name"]), found)}
        return {k: _by_name(v, f"{name}.{k}", found, within=within) for k, v in value.items()}
    if isinstance(value, list):
        if all(isinstance(item, str) for item in value) and not (within or holds_secrets(name)):
            value = _by_flag(value, found)  # another program's arguments, perhaps
        elif value and all(map(_is_named_text, value)):  # as headers or a query are often given
            value = [[key, _by_name(text, key, found)] for key, text in value]
        return [_by_name(item, name, found, within=within) for item in value]
    if is_secret(name, value) or (within and is_secret("secret", value)):
        _note(str(value), found)
        return HIDDEN
    if isinstance(value, str):
        _note_spans(value, found)
    return value


def _is_named_text(item: object) -> bool:
    return type(item) is list and list(map(type, item)) == [str, str]


def _by_flag(words: Sequence[str], found: set[str]) -> Iterator[str]:
    for before, word in zip(["", *words], words, strict=False):
        is_value = before.startswith("-") and "=" not in before and not word.startswith("--")
        pair = _ARGUMENT.fullmatch(word)
        if is_value and is_secret(before, word):
            _note(word, found)
            yield HIDDEN
        elif pair and is_secret(pair[1], value := pair[2].strip("'\"")):
            _note(value, found)
            yield f"{pair[1]}={HIDDEN}"
        else:
            _note_spans(word, found)
            yield word


def _note(secret: str, found: set[str]) -> None:
    found |= {secret, secret.strip(), re.sub("^(Bearer|Basic|Token) ", "", secret)}


def _note_spans(text: str, found: set[str]) -> None:
    for start, end in secret_spans(text):
        secret = text[start:end]
        if text.startswith("@", end):
            secret = secret.partition(":")[2] or secret
        # A user's name, or a signature's date, may well be in another setting by chance.
        if _is_distinctive(secret) and not re.fullmatch(r"[\d:TZ%A.-]+|[a-z.-]{,11}\d?", secret):
            _note(unquote(secret), found)


def _around() -> set[str]:
    """The secrets in the environment and on the command line."""
    names = _secret_variables(tuple(os.environ))
    pairs = ((name, os.environ.get(name, "").strip()) for name in names)
    found = {value for name, value in pairs if is_secret(name, value) and _is_distinctive(value)}
    return {value for value in found if not os.path.isfile(value)} | _typed(tuple(sys.argv))


@functools.lru_cache(maxsize=1)
def _secret_variables(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if is_secret(name, "a1" * 8)]


@functools.lru_cache(maxsize=1)
def _typed(words: tuple[str, ...]) -> set[str]:
    found: set[str] = set()
    list(_by_flag(words, found))
    return set(filter(_is_distinctive, found))


def _is_distinctive(value: str) -> bool:
    """Whether it would not turn up by chance, as `postgres` or `123456` might."""
    return len(value) >= 12 or (
        len(value) >= _SHORTEST and not value.isalpha() and not value.isdigit()
    )


def _spellings(secrets: Iterable[str]) -> list[str]:
    """Each as it is, in a URL and in a `repr`; the longest first, since one may hold another."""
    long = (value for value in secrets if len(value) >= _SHORTEST)
    return sorted({form for value in long for form in _forms(value)}, key=lambda v: (-len(v), v))


@functools.cache
def _forms(value: str) -> tuple[str, ...]:
    raw = value.encode(errors="backslashreplace")
    return value, quote(raw), quote(raw, safe=""), quote_plus(raw), repr(value)[1:-1]


def _without(text: str, values: list[str]) -> str:
    for value in values:
        if value in text:
            edge = "" if _is_distinctive(value) else r"\b"
            text = re.sub(f"{edge}{re.escape(value)}{edge}", HIDDEN, text)
    parts, done = [], 0
    for start, end in sorted(secret_spans(text)):
        if start >= done:
            parts += [text[done:start], HIDDEN]
        done = max(done, end)
    return "".join(parts) + text[done:]


def _map_text(tree: T, change: Callable[[str], str]) -> T:
    return map_atoms(tree, lambda v: change(v) if isinstance(v, str) and len(v) >= _SHORTEST else v)
