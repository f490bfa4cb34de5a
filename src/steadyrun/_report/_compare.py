"""Where two runs differ: in their settings, their code and their results."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from steadyrun._changes import UNSET
from steadyrun._format import last_trained
from steadyrun._nested import same
from steadyrun._report._summary import Summary

Differences = dict[str, dict[str, Any]]  # by key, the sides "a" and "b" that have a value


def compare(a: Summary, b: Summary) -> dict[str, Differences]:
    return {
        "config": _differences(a.settings, b.settings),
        "code": _differences(_code(a), _code(b)),
        "results": _differences(_results(a), _results(b)),
    }


def _code(run: Summary) -> dict[str, object]:
    """What the last attempt that trained ran on. A rerun of a finished run does not count."""
    attempt: Mapping[str, Any] = last_trained(run.attempts) or (run.attempts or [{}])[-1]
    git = {f"git.{key}": value for key, value in (attempt.get("git") or {}).items()}
    hardware = {key: attempt[key] for key in ("device", "world_size", "threads") if key in attempt}
    return {**git, **attempt.get("versions", {}), **hardware}


def _results(run: Summary) -> dict[str, Any]:
    best = {f"best {run.best['key']}": run.best["value"]} if run.best else {}
    last = {f"last {key}": value for key, value in run.last_values().items()}
    return {"status": run.status, "step": run.step} | best | last


def _differences(a: dict[str, object], b: dict[str, object]) -> Differences:
    return {
        key: {side: values[key] for side, values in (("a", a), ("b", b)) if key in values}
        for key in a | b
        if not same(a.get(key, UNSET), b.get(key, UNSET))
    }
