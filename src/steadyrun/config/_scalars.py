"""What an unquoted word means, in a file or on the command line."""

from __future__ import annotations

import functools
import re
from typing import Any

BASE_KEYS = ("_base_", "_BASE_")
REQUIRED = "???"
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

# The numbers that OmegaConf reads, except base 60 and octal.
_DECIMAL = re.compile(r"[-+]?[0-9][0-9_]*")
_HEX_OR_BINARY = re.compile(r"[-+]?0(x_*[0-9a-fA-F][0-9a-fA-F_]*|b_*[01][01_]*)")
_FLOAT = re.compile(
    r"""[-+]?[0-9][0-9_]*\.[0-9_]*([eE][-+][0-9]+)?
      | [-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+
      | \.[0-9][0-9_]*([eE][-+][0-9]+)?""",
    re.VERBOSE,
)
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_LONGEST_NUMBER = 3500  # Python refuses to convert much longer integers


class Verbatim(str):
    """Text tagged `!!str`, in which `${...}`, `???` and `_base_` have no special meaning."""

    __slots__ = ()


def is_special(text: str) -> bool:
    """Whether `load` would act on this text, unless it is `Verbatim`."""
    return "${" in text or text == REQUIRED or text in BASE_KEYS


def is_interpolation(value: object) -> bool:
    return type(value) is str and "${" in value


def is_required(value: object) -> bool:
    return type(value) is str and value == REQUIRED


@functools.lru_cache(maxsize=4096, typed=True)  # the configs of a listing have most words in common
def read_word(word: str) -> Any:
    """The None, bool or number that `word` spells; otherwise the word itself."""
    if word in ("", "~", "null", "Null", "NULL"):
        return None
    if word.lower() in BOOLEANS and word in (word.lower(), word.title(), word.upper()):
        return BOOLEANS[word.lower()]
    if len(word) > _LONGEST_NUMBER:
        return word
    digits = word.replace("_", "")
    if _DECIMAL.fullmatch(word):
        return int(digits)
    if _HEX_OR_BINARY.fullmatch(word):
        return int(digits, 0)
    if _FLOAT.fullmatch(word):
        return float(digits)
    if _NOT_FINITE.fullmatch(word):
        return float(word.replace(".", ""))
    return word


def read_key(word: str) -> object:
    """As `read_word`, but `on`, `off`, `yes` and `no` stay text."""
    return word if word.lower() in ("on", "off", "yes", "no") else read_word(word)
