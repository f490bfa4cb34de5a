"""Tells a value that follows an accepted change from data that only happens to look like one."""

from __future__ import annotations

import math
from typing import Any

from steadyrun.checkpoint._values import Place
from steadyrun.run._as_built import differ, is_sequence
from steadyrun.run._changes import Change


def following(changed: dict[Place, Change], causes: list[Change]) -> set[Place]:
    """The places of one object whose new values come from `causes`.

    In a shuffled split, some entry may well go from 1 to 2 just as `epochs` does. So equal values
    prove nothing where their neighbours changed for no reason, and then the name has to fit too.
    """
    found, in_doubt = set(), set()
    for place, change in changed.items():
        # A new seed redraws all the data, and is itself a small number.
        possible = [c for c in causes if "seed" in _key(change) or not _key(c).endswith("seed")]
        if repeats(change, possible):
            found.add(place)
        else:
            in_doubt.add(_neighbourhood(place, change))
    return {
        place
        for place in found
        if _neighbourhood(place, change := changed[place]) not in in_doubt
        or repeats(change, [cause for cause in causes if _key(cause) == _key(change)])
    }


def repeats(change: Change, causes: list[Change]) -> bool:
    """Whether the values are a cause's, or, as in `[0, cfg.high]`, each that differs is."""
    name, old, new = change
    if any(_close(cause.old, old) and _close(cause.new, new) for cause in causes):
        return True
    if not (is_sequence(old) and is_sequence(new) and len(old) == len(new)):
        return False
    items = [Change(name, a, b) for a, b in zip(old, new, strict=True) if differ(a, b)]
    return all(repeats(item, causes) for item in items)


def _key(change: Change) -> str:
    return change.name.rpartition(".")[2].lower()


def _neighbourhood(place: Place, change: Change) -> tuple[Place, type]:
    """The values of one type within the outermost list, or else within one dict."""
    numbered = (depth for depth, key in enumerate(place) if isinstance(key, int))
    return place[: next(numbered, len(place) - 1)], type(change.new)


def _close(a: Any, b: Any) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-6)  # a buffer rounds the config's value
    return not differ(a, b)
