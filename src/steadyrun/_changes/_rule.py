"""Promise 5: a setting that differs from the stored one is refused, or allowed and recorded."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from steadyrun._nested import same
from steadyrun.errors import ChangeError


class _Unset:
    def __repr__(self) -> str:
        return "(not set)"

    def __reduce__(self) -> str:
        return "UNSET"


UNSET = _Unset()


class Change(NamedTuple):
    name: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.name}: {self.old!r} -> {self.new!r}"

    def as_json(self) -> dict[str, Any]:
        return {side: v for side, v in (("from", self.old), ("to", self.new)) if v is not UNSET}


def changes_between(
    old: Mapping[Any, object], new: Mapping[Any, object], prefix: str = ""
) -> Iterator[Change]:
    for key in {**old, **new}:
        name, was, now = f"{prefix}{key}", old.get(key, UNSET), new.get(key, UNSET)
        if isinstance(was, Mapping) and isinstance(now, Mapping):
            yield from changes_between(was, now, f"{name}.")
        elif not same(was, now):
            yield Change(name, was, now)


def is_allowed(name: str, patterns: Iterable[str]) -> bool:
    """A pattern covers the names that it matches, and everything beneath them."""
    return any(
        name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        for pattern in patterns
    )


def refuse_unless_allowed(changes: Iterable[Change], patterns: list[str], source: Path) -> None:
    if refused := [change for change in changes if not is_allowed(change.name, patterns)]:
        raise refusal(refused, patterns, source)


def refusal(
    refused: list[Change], patterns: list[str], source: Path, advice: Iterable[str] = ()
) -> ChangeError:
    names = [*patterns, *(change.name for change in refused)]
    lines = [
        f"These settings differ from those stored in {source}:",
        *(f"  {change}" for change in refused),
        f"Put them back, use a new folder, or go on with Run(..., allow_change={names!r}).",
        *advice,
    ]
    return ChangeError("\n".join(lines))


def unexplained(
    changes: Iterable[Change], accepted_config_changes: Iterable[Change], allowed: Iterable[str]
) -> list[Change]:
    """Those of `changes` that still need a permission.

    A setting may go by its own name, without its owner's. So `run.batch_size` is covered by
    `allow_change=["batch_size"]`, and by an accepted change to the config's `data.batch_size`.
    """
    patterns = list(allowed)
    names = {*patterns, *(_own_name(change) for change in accepted_config_changes)}
    return [c for c in changes if not is_allowed(c.name, patterns) and _own_name(c) not in names]


def _own_name(change: Change) -> str:
    return change.name.rpartition(".")[2]
