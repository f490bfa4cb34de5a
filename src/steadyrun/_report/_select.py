"""Choosing runs, putting them in order, and finding the settings in which they differ.

The report's filter, `page/where.js`, reads conditions as this does.
"""

from __future__ import annotations

import json
import math
import operator
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from steadyrun._changes import UNSET
from steadyrun._format import STATUSES
from steadyrun._nested import same
from steadyrun._report import _keys
from steadyrun._report._listing import column_names, summarize_all
from steadyrun._report._remote import placed
from steadyrun._report._summary import DAMAGED, SEED, Summary
from steadyrun.config import mixed_order, read_word

_FIELDS: dict[str, Callable[[Summary], Any]] = {
    "dir": lambda run: placed(run.dir),
    "status": lambda run: run.status,
    "step": lambda run: run.step,
    "progress": lambda run: run.progress,
    "best": lambda run: run.best and run.best["value"],
    "age": lambda run: run.updated and time.time() - run.updated,
}
_CONDITION = re.compile(r"\s*(.+?)\s*(!=|<=|>=|==|=|<|>)\s*(.*?)\s*", re.DOTALL)
_BEFORE_ANOTHER = re.compile(r"\s+(?:and\s+)?(?=[^\s!<>=]+\s*(?:!=|[<>=]))")
_NOT_FINITE = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}  # as tables show them
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def select_runs(roots: Iterable[Path], conditions: Iterable[str] = ()) -> list[Summary]:
    """The runs under `roots` that meet every condition, such as `lr<0.1` or `status=killed`."""
    everything = {run.dir.resolve(): run for root in roots for run in summarize_all(root)}
    runs = list(everything.values())
    tests = [_condition(text, runs) for text in conditions] if runs else []
    return [run for run in runs if all(test(run) for test in tests)]


def require_runs(roots: Sequence[Path], conditions: Sequence[str] = ()) -> list[Summary]:
    if runs := select_runs(roots, conditions):
        return runs
    which = f" with {' and '.join(conditions)}" if conditions else ""
    raise ValueError(f"There is no run{which} in {' or '.join(map(placed, roots))}.")


def ordered_runs(runs: Sequence[Summary], name: str, *, reverse: bool) -> list[Summary]:
    """Smallest first, but best first for `best`. Runs without a value come last either way."""
    value_of = _column(name, runs)
    ranked, rest = [], []
    for run in runs:
        value = value_of(run)
        if value is None or value is UNSET or value != value:
            rest.append(run)
        else:
            larger_wins = name == "best" and run.best and run.best["mode"] == "max"
            ranked.append((mixed_order(-value if larger_wins else value), run))
    return [run for _, run in sorted(ranked, key=lambda pair: pair[0], reverse=reverse)] + rest


def differing_settings(runs: Sequence[Summary]) -> list[str]:
    """The settings that tell the runs apart, without those that only repeat a folder or a seed."""
    readable = [run for run in runs if run.has_config]
    keys = dict.fromkeys([*(key for run in readable for key in run.config), SEED])
    rows = [run.settings for run in readable]
    columns = {key: [Alike(row.get(key, UNSET)) for row in rows] for key in keys}
    if any("seed" in key.lower() and columns[key] == columns[SEED] for key in keys if key != SEED):
        del columns[SEED]
    return [
        key
        for key, column in columns.items()
        if len(set(column)) > 1 and not all(_is_its_folder(run, key) for run in readable)
    ]


def column_headings(
    keys: Sequence[str], metrics: Sequence[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """For a table's settings and metrics. Where names clash, they are what `--where` takes."""
    fields = ["run", *_FIELDS]
    named = column_names(keys, fields, "config")
    return named, column_names(metrics, [*fields, *named.values()], "metrics")


class Alike:
    """A setting as a key: equal to those that `config.diff` takes for the same."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Alike) and same(self.value, other.value)

    def __hash__(self) -> int:
        value = self.value
        return len(value) if isinstance(value, list | dict) else hash(value == value and value)


def names(runs: Sequence[Summary]) -> list[str]:
    """Each run's path from the folder that holds them all."""
    folders = [Path(os.path.abspath(run.dir)) for run in runs]
    shared = os.path.commonpath([folder.parent for folder in folders]) if runs else ""
    return [str(folder.relative_to(shared)) for folder in folders]


def field_values(run: Summary) -> dict[str, object]:
    return {name: value_of(run) for name, value_of in _FIELDS.items()}


def metric_names(runs: Iterable[Summary]) -> list[str]:
    return list(dict.fromkeys(key for run in runs for key in run.last_values()))


def leading_metrics(runs: Sequence[Summary], keys: Sequence[str]) -> list[str]:
    """`keys`, with the likeliest first: the key of `Run(best=...)`, then the losses."""
    best = {run.best["key"] for run in runs if run.best}
    return sorted(keys, key=lambda key: (key not in best, "loss" not in key.lower()))


def check_metrics(runs: Sequence[Summary], keys: Iterable[str]) -> None:
    for key in keys:
        if runs and not any(run.last_values([key]) for run in runs):
            damage = next((f" {run.problem}" for run in runs if run.problem), "")
            raise ValueError(f"{_keys.unknown(key, metric_names(runs), 'metric')}{damage}")


def _is_its_folder(run: Summary, key: str) -> bool:
    value = run.config.get(key)  # by two names: /data/cifar is not the folder of runs/cifar
    return isinstance(value, str) and Path(value).parts[-2:] == run.dir.absolute().parts[-2:]


def _column(name: str, runs: Sequence[Summary]) -> Callable[[Summary], Any]:
    """A field, else a setting, else a metric's last value. `config.` or `metrics.` says which."""
    if name in _FIELDS:
        return _FIELDS[name]
    keys = list(dict.fromkeys(key for run in runs for key in run.config))
    for known in (keys, [SEED]):
        for spelling in (name, name.removeprefix("config.")):
            if _keys.matches(spelling, known):
                key = _keys.find_key(spelling, known, "setting")
                return lambda run: run.settings.get(key, UNSET)
    for metric in (name, name.removeprefix("metrics.")):
        if any(run.last_values([metric]) for run in runs):
            return lambda run: run.last_values([metric]).get(metric, UNSET)
    raise _keys.unknown(name, [*_FIELDS, *keys, *metric_names(runs)], "column, setting or metric")


def _condition(text: str, runs: Sequence[Summary]) -> Callable[[Summary], bool]:
    """One test, or several in a row. A value that a run really has is never taken for several."""
    if not (parts := _CONDITION.fullmatch(text)):
        raise ValueError(
            f"The condition {text!r} is not understood. Write KEY=VALUE, or use !=, <, <=, > or "
            ">=, in quotes: 'lr<0.01'."
        )
    name, sign, word = parts.groups()
    value_of, wanted = _column(name, runs), _value(word)
    gap = _BEFORE_ANOTHER.search(word) if wanted == word else None  # none within quotes or a list
    is_slip = re.match(r"[<>=] ?-?[.0-9]", word)  # as in lr=>1
    is_absent = (gap or is_slip) and not any(_equals(value_of(run), word, wanted) for run in runs)
    if is_slip and is_absent:
        raise ValueError(f"The condition {text!r} has no such sign. Use =, !=, <, <=, > or >=.")
    if gap and is_absent:
        halves = text[: parts.start(3) + gap.start()], word[gap.end() :]
        first, rest = (_condition(half, runs) for half in halves)
        return lambda run: first(run) and rest(run)
    if name == "status" and not any(_equals(s, word, wanted) for s in (*STATUSES, DAMAGED)):
        raise _keys.unknown(word, (*STATUSES, DAMAGED), "status")
    if sign not in _ORDERS:
        return lambda run: _equals(value_of(run), word, wanted) != (sign == "!=")
    if type(wanted) not in (int, float):
        raise ValueError(f"The condition {text!r} needs a number after {sign}.")
    return lambda run: type(v := value_of(run)) in (int, float) and _ORDERS[sign](v, wanted)


def _value(word: str) -> Any:
    try:
        return json.loads(word)
    except (ValueError, RecursionError):
        return _NOT_FINITE.get(word, read_word(word))


def _equals(value: object, word: str, wanted: object) -> bool:
    if isinstance(value, str) and (value == word or fnmatchcase(value, word)):
        return True
    return same(value, wanted)
