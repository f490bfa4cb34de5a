"""Tells a value that follows an accepted change from data that only happens to look like one."""

from __future__ import annotations

import math
import re
from typing import Any

from steadyrun._changes import Change
from steadyrun._format import Place
from steadyrun._tracking._as_built import differ, is_sequence


def following(changed: dict[Place, Change], causes: list[Change]) -> set[Place]:
    """The places of one object whose new values come from `causes`.

    In a shuffled split, some entry may well go from 1 to 2 just as `epochs` does. So the names
    must fit too, unless the values are telling and nothing like them changed for no reason.
    """
    telling = list(filter(_is_telling, causes))
    by_value = {place for place, change in changed.items() if repeats(change, telling)}
    by_name = {
        place
        for place, change in changed.items()
        if repeats(change, [cause for cause in causes if _words(cause) & _words(change)])
    }
    unexplained = {type(changed[place].new) for place in changed.keys() - by_value - by_name}
    if not unexplained:
        return by_name | by_value
    fractions = {place for place in by_value if type(changed[place].new) is float}
    return by_name if float in unexplained else by_name | fractions


def repeats(change: Change, causes: list[Change]) -> bool:
    """Whether the values are a cause's, or, as in `[0, cfg.high]`, each that differs is."""
    name, old, new = change
    if any(_close(cause.old, old) and _close(cause.new, new) for cause in causes):
        return True
    if not (is_sequence(old) and is_sequence(new) and len(old) == len(new)):
        return False
    items = [Change(name, a, b) for a, b in zip(old, new, strict=True) if differ(a, b)]
    return all(repeats(item, causes) for item in items)


def _is_telling(cause: Change) -> bool:
    """Flags and single digits often match by chance, and a new seed redraws all the data."""
    is_small = all(isinstance(value, int) and abs(value) < 10 for value in (cause.old, cause.new))
    return not is_small and "seed" not in _words(cause)


def _words(change: Change) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", change.name.rpartition(".")[2].lower()))


def _close(a: Any, b: Any) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-6)  # a buffer rounds the config's value
    return not differ(a, b)
