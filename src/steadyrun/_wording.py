"""Phrases that many messages need, worded in one way."""

from __future__ import annotations

from collections.abc import Iterable


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def abridged(items: Iterable[object], most: int, separator: str = ", ") -> str:
    """The first few, as in `a, b and 3 more`. On lines of their own, the count gets one too."""
    texts = list(map(str, items))
    before = separator if "\n" in separator else " "
    more = f"{before}and {len(texts) - most} more" if len(texts) > most else ""
    return separator.join(texts[:most]) + more


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.5) -> str:
    """A sentence, after a space, that offers the nearest known name; empty if none is near."""
    import difflib

    by_folded = {candidate.casefold(): candidate for candidate in known}
    near = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=cutoff)
    return f" Did you mean {by_folded[near[0]]!r}?" if near else ""
