"""Repairs to suggest in error messages."""

from __future__ import annotations

import re
from collections.abc import Iterable


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, after a space, that offers the nearest known name; empty if none is near."""
    import difflib

    by_folded = {candidate.casefold(): candidate for candidate in known}
    near = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.5)
    return f" Did you mean {by_folded[near[0]]!r}?" if near else ""


def pasting_hint(text: str, line: int) -> str:
    """What copying and pasting left on this line or the one before, counted from 1, if anything."""
    lines = re.split("\r\n?|\n", text)[max(line - 2, 0) : line]
    if any(each.lstrip().startswith("```") for each in lines):
        return "Remove the ``` lines of the Markdown code block."
    if any(each.startswith(("<<<<<<<", "=======", ">>>>>>>")) for each in lines):
        return "Resolve the merge conflict."
    if any("\xa0" in each for each in lines):
        return "Retype the no-break spaces on this line or the one before."
    return ""
