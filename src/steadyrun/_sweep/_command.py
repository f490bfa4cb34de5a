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


def same_script(one: Sequence[str], other: Sequence[str]) -> bool:
    """As `same_command`, but either may have a wrapper such as `srun` or `uv run` in front."""
    short, long = sorted((one, other), key=len)
    extra = len(long) - len(short)
    sets_variable = any(re.match(r"\w+=", word) for word in long[:extra])  # as `env` does
    return not sets_variable and same_command(short, long[extra:])


def _plain(word: str) -> str:
    if re.fullmatch(r"([^=]*/)?python[\d.]*", word) and not os.path.isdir(word):
        return "python"
    return os.path.abspath(word) if os.path.isfile(word) else word
