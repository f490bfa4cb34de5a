"""The command of a sweep, which is no part of its points' names and so must stay the same."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from steadyrun._secrets import hide_command


def same_command(one: Sequence[str], other: Sequence[str]) -> bool:
    """Whether they differ only in secrets, in the Python's path, or in how a file is spelt."""
    if one == other:
        return True
    return list(map(_plain, hide_command(one))) == list(map(_plain, hide_command(other)))


def _plain(word: str) -> str:
    if re.fullmatch(r"([^=]*/)?python[\d.]*", word) and not os.path.isdir(word):
        return "python"
    return os.path.abspath(word) if os.path.isfile(word) else word
