"""Promise 5: a setting that differs from the stored one is refused, or allowed and recorded."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from steadyrun import config
from steadyrun.errors import ChangeError


class _Unset:
    def __repr__(self) -> str:
        return "(not set)"

    def __reduce__(self) -> str:
        return "UNSET"


UNSET = _Unset()
# Small numbers are often equal by chance, so the config's name has to fit as well.
_CONFIG_NAMES = {"run.seed": "seed", "run.batch_size": "batch|bs", "run.accumulate": "acc"}


class Change(NamedTuple):
    name: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.name}: {self.old!r} -> {self.new!r}"

    def as_json(self) -> dict[str, Any]:
        return {side: v for side, v in (("from", self.old), ("to", self.new)) if v is not UNSET}


def changes_between(
    old: Mapping[Any, Any], new: Mapping[Any, Any], prefix: str = ""
) -> Iterator[Change]:
    for key in {**old, **new}:
        name, was, now = f"{prefix}{key}", old.get(key, UNSET), new.get(key, UNSET)
        if isinstance(was, Mapping) and isinstance(now, Mapping):
            yield from changes_between(was, now, f"{name}.")
        elif was is UNSET or now is UNSET or config.diff({"": now}, {"": was}):
            yield Change(name, was, now)


def is_allowed(name: str, patterns: Iterable[str]) -> bool:
    """A pattern covers the names that it matches, and everything beneath them."""
    return any(
        name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        for pattern in patterns
    )


def refuse_unless_allowed(changes: Iterable[Change], patterns: list[str], source: Path) -> None:
    refused = [change for change in changes if not is_allowed(change.name, patterns)]
    if refused:
        listing = "".join(f"\n  {change}" for change in refused)
        names = [*patterns, *(change.name for change in refused)]
        raise ChangeError(
            f"These settings differ from those stored in {source}:{listing}\n"
            f"Put them back, use a new folder, or go on with Run(..., allow_change={names!r})."
        )


def follows_from(change: Change, config_changes: Iterable[Change]) -> bool:
    """Whether `run.batch_size`, say, only repeats a change to the config's own batch size."""
    return any(
        (other.old, other.new) == (change.old, change.new)
        and re.search(_CONFIG_NAMES.get(change.name, ""), other.name, re.IGNORECASE)
        for other in config_changes
    )
