"""From a sweep file to its points. Every mistake is refused here, before anything starts."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from steadyrun._nested import Tree
from steadyrun._secrets import hide_settings
from steadyrun._sweep._points import Point, Setting, Spelt
from steadyrun._wording import did_you_mean
from steadyrun.config import AMBIGUOUS, MAX_DEPTH, read_file, read_word
from steadyrun.errors import ConfigError

MAX_POINTS = 100_000
_MAX_SETTINGS = 5_000_000  # of all points together
_LONGEST_KEY = 1000
_LARGEST_INT = 10**300
_HEADINGS = ("grid", "zip", "cases")
_EXAMPLE = "as in `grid: {lr: [0.1, 0.01]}`"


class _Key(NamedTuple):
    prefix: str  # "+" or "++" as in an override, or "--" for a script that uses argparse
    name: str


class _Axis(NamedTuple):
    """Alternatives, of which each point takes one."""

    place: str
    choices: list[list[tuple[_Key, Any]]]


class _Mistake(Exception):
    """Becomes a ConfigError that names the file."""


def read_points(path: Path) -> list[Point]:
    """The points in the file's order, with the last axis changing fastest."""
    try:
        axes = list(_axes(_read(path)))
        count = _count(axes)
        settled = [_settle(axis) for axis in axes]
        _refuse_overlaps(axes, settled)
        width = sum(max(len(_keys(choice)) for choice in axis) for axis in settled)
        if count * width > _MAX_SETTINGS:
            raise _Mistake(
                f"{count:,} points of {width:,} settings are over the limit of {_MAX_SETTINGS:,} "
                "settings in all. Move those that do not vary to the script's config."
            )
    except _Mistake as mistake:
        raise ConfigError(f"{path}: {mistake}") from None
    return [Point.of(tuple(itertools.chain(*chosen))) for chosen in itertools.product(*settled)]


def _read(path: Path) -> Tree:
    tree = read_file(path, _read_word)
    hide_settings(tree)  # so that a secret is known wherever else the file has it
    return tree


def _read_word(word: str) -> object:
    value = read_word(word)
    if word.lower() in AMBIGUOUS and isinstance(value, bool):
        return Spelt(word, word)
    if isinstance(value, float) and value.is_integer() and "e" in word.lower():
        return Spelt(word, value)
    return value


def _axes(tree: Tree) -> Iterator[_Axis]:
    if not tree:
        raise _Mistake(f"the file is empty. Write grid, zip or cases, {_EXAMPLE}.")
    for heading in tree:
        _refuse_unpassable(heading, "a heading")
        if heading not in _HEADINGS:
            raise _Mistake(
                f"unknown heading {heading!r}.{did_you_mean(str(heading), _HEADINGS)} Settings "
                f"go under grid, zip or cases, indented or {_EXAMPLE}."
            )
    for heading, body in tree.items():
        if heading == "cases":
            yield _cases(body)
        elif not body or not isinstance(body, dict):
            raise _Mistake(
                f"{heading} must hold keys with a list each, as in `{heading}: {{lr: [0.1, "
                f"0.01]}}`, but {_holds(body)}."
            )
        elif heading == "zip":
            yield _zip(body)
        else:
            for key, values in _flat(body):
                place = f"{key.name!r} under grid"
                yield _Axis(place, [[(key, value)] for value in _values(values, place)])


def _zip(body: Tree) -> _Axis:
    columns = list(_flat(body))
    for key, values in columns:
        if _values(values, f"{key.name!r} under zip") is not values:
            raise _Mistake(
                f"{key.name!r} under zip is not a list. Put its values in [brackets], or move it "
                "under grid to give every point this one value."
            )
    if len({len(values) for _, values in columns}) > 1:
        lengths = ", ".join(f"{key.name!r} has {len(values)}" for key, values in columns)
        raise _Mistake(f"the lists under zip must be of equal length, but {lengths}.")
    paired = zip(*([(key, value) for value in values] for key, values in columns), strict=True)
    return _Axis("zip", list(map(list, paired)))


def _cases(body: object) -> _Axis:
    example = "as in `- {model: small, lr: 0.1}`"
    if not body or not isinstance(body, list):
        raise _Mistake(f"cases must be a list with a case a line, {example}, but {_holds(body)}.")
    for number, case in enumerate(body, 1):
        if not isinstance(case, dict):
            raise _Mistake(f"case {number} must hold settings, {example}, but {_holds(case)}.")
    return _Axis("cases", [list(_flat(case)) for case in body])


def _values(values: object, place: str) -> list[object]:
    if values in (None, [], {}):
        raise _Mistake(f"{place} is empty. List its values, or write [null] to pass null.")
    return values if isinstance(values, list) else [values]


def _holds(value: object) -> str:
    if value in (None, [], {}):
        return "it is empty"
    kinds: dict[type, str] = {list: "a list", dict: "a mapping"}
    return f"it is {kinds.get(type(value), 'a single value')}"


def _flat(branch: Tree, above: _Key | None = None) -> Iterator[tuple[_Key, Any]]:
    for part, value in branch.items():
        _refuse_unpassable(part, above.name if above else "a key")
        prefix = next(start for start in ("--", "++", "+", "") if str(part).startswith(start))
        name = str(part).removeprefix(prefix)
        key = _Key(prefix or above.prefix, f"{above.name}.{name}") if above else _Key(prefix, name)
        if not isinstance(part, str | int) or isinstance(part, bool):
            raise _Mistake(f"the key {part!r} is not text. Put it in quotes.")
        if not name.isprintable() or re.search(r"^[-+. ]|[. ]$|\.\.|[=:]|^$", name):
            raise _Mistake(
                f"{key.name!r} cannot be the key of a key=value argument. Write a name such as "
                "`optim.lr`, then a colon and a space."
            )
        if isinstance(value, dict) and value:
            yield from _flat(value, key)
        else:
            yield key, value


def _count(axes: list[_Axis]) -> int:
    sizes = [len(axis.choices) for axis in axes]
    digits = sum(map(math.log10, sizes))  # the product itself may be too long to work out
    count = math.prod(sizes) if digits < 30 else None
    if count is None or count > MAX_POINTS:
        shown = f"about 10^{digits:.0f}" if count is None else f"{count:,}"
        raise _Mistake(
            f"{shown} points are over the limit of {MAX_POINTS:,}. Shorten the lists, or pair "
            "some up under zip."
        )
    return count


def _settle(axis: _Axis) -> list[tuple[Setting, ...]]:
    """Axes share no key, so two points are the same only if two choices of one axis are."""
    choices, seen = [], dict[str, int]()
    for number, pairs in enumerate(axis.choices, 1):
        for key, value in pairs:
            _refuse_unpassable(value, key.name)
        choice = tuple(Setting(*key, value) for key, value in pairs)
        _refuse_clash(_keys(choice), f"entry {number} of {axis.place}")
        point = Point.of(choice)
        if (first := seen.setdefault(point.name, number)) != number:
            raise _Mistake(
                f"entries {first} and {number} of {axis.place} are duplicates: both give "
                f"{' '.join(point.shown)[:200] or 'the defaults'}. Remove one."
                + " A secret does not tell points apart; pair it with a label under zip."
                * any(setting.is_secret for setting in choice)
            )
        choices.append(choice)
    return choices


def _refuse_unpassable(value: object, key: str) -> None:
    if len(key) > _LONGEST_KEY or key.count(".") >= MAX_DEPTH:
        raise _Mistake(f"the key that starts with {key[:40]!r} is too long. Shorten it.")
    if isinstance(value, bytes) or (isinstance(value, int) and abs(value) > _LARGEST_INT):
        raise _Mistake(f"{key!r} holds binary data or a huge number. Write it as quoted text.")
    if isinstance(value, list):
        for item in value:
            _refuse_unpassable(item, key)
    elif isinstance(value, dict):
        for name, item in value.items():
            _refuse_unpassable(name, key)
            _refuse_unpassable(item, f"{key}.{name}")


def _keys(choice: tuple[Setting, ...]) -> list[str]:
    return [leaf.key for setting in choice for leaf in setting.leaves]


def _refuse_overlaps(axes: list[_Axis], settled: list[list[tuple[Setting, ...]]]) -> None:
    # The choices of one axis never meet, so they may set `optim` in one and `optim.lr` in another.
    owners: dict[str, int] = {}
    branches: dict[str, int] = {}
    for index, choices in enumerate(settled):
        for key in dict.fromkeys(key for choice in choices for key in _keys(choice)):
            rivals = [owners.setdefault(key, index), branches.get(key, index)]
            for parent in _parents(key):
                rivals.append(owners.get(parent, index))
                branches.setdefault(parent, index)
            if (other := min(rivals)) != index:
                raise _Mistake(
                    f"{key!r} is set twice: by {axes[other].place}, and by {axes[index].place}. "
                    "Keep it in one place."
                )


def _refuse_clash(keys: list[str], place: str) -> None:
    seen: set[str] = set()
    for key in sorted(keys):
        if not seen.isdisjoint([key, *_parents(key)]):
            raise _Mistake(f"{key!r} is set twice by {place}. Remove one.")
        seen.add(key)


def _parents(key: str) -> list[str]:
    return [key[: dot.start()] for dot in re.finditer(r"\.", key)]
