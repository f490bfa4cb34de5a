"""Whether a replay logged what the run did, and if not, what else had changed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from steadyrun._check._compare import is_ignored
from steadyrun._check._replay._past import Past
from steadyrun._check._trace import Trace
from steadyrun._format import AttemptRecord
from steadyrun._nested import same
from steadyrun.metrics import Row

_HARDWARE = (
    "That points at hardware or a kernel, not at the data; or at a script that has been edited, or "
    "does not resume exactly, which `steadyrun check` would show."
)
_CHANCE = (
    "Two replays differ from each other too. That points at hardware, a kernel or a generator "
    "without a seed, not at the data. `steadyrun check` looks for the cause."
)


@dataclass
class Difference:
    step: int
    key: str | None  # None if the run's weights were not finite by then, and the replay's are
    recorded: float | None = None
    replayed: float | None = None


@dataclass
class Comparison:
    matches: bool | None  # None if the history has nothing to compare
    first_step: int | None = None
    last_step: int | None = None
    difference: Difference | None = None
    causes: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)


def compare(
    past: Past,
    trace: Trace,
    attempt: AttemptRecord,
    again: Callable[[], Trace],
    ignore: Sequence[str],
) -> Comparison:
    """`attempt` is the replay's own. It is made `again` only if something differs."""
    pairs = [
        Difference(step, key, past.rows[step][key], value)
        for step, row in _rows(trace).items()
        for key, value in row.items()
        if key != "step" and key in past.rows.get(step, ()) and not is_ignored(key, ignore)
    ]
    differences = [pair for pair in pairs if not same(pair.recorded, pair.replayed)]
    measured, repeats = _measured(trace, again()) if differences else (set(), True)
    steps = [pair.step for pair in pairs if pair.key not in measured]
    first = next((one for one in differences if one.key not in measured), None)
    result = Comparison(first is None if steps else None, not_compared=sorted(measured))
    result.first_step, result.last_step = min(steps, default=None), max(steps, default=None)
    is_healthy = not any(moment[0]["weights"] for moment in trace.steps.values())
    if first is None and past.has_diverged and is_healthy and trace.last >= past.reached:
        first, result.matches = Difference(trace.last, None), False
    if first is not None:
        changed = _changed(past, attempt, min(trace.steps) - 1, first.step)
        result.difference, result.causes = first, changed or [_HARDWARE if repeats else _CHANCE]
    return result


def _rows(trace: Trace) -> dict[int, Row]:
    rows = {step: trace.steps[step][0]["row"] for step in sorted(trace.steps)}
    for row in trace.findings[0].get("logged_later", ()):
        rows[row["step"]] = rows.get(row["step"], {}) | row
    return rows


def _measured(one: Trace, other: Trace) -> tuple[set[str], bool]:
    """The keys that vary while training does not, as a time does; and whether training repeats."""
    keys: set[str] = set()
    theirs = _rows(other)
    for step, row in _rows(one).items():
        if step not in theirs or _bits(one, step) != _bits(other, step):
            return keys, False
        keys |= {k for k, value in row.items() if not same(value, theirs[step].get(k, value))}
    return keys, True


def _bits(trace: Trace, step: int) -> str | None:
    return trace.steps[step][0]["bits"] if step in trace.steps else None


def _changed(past: Past, replay: AttemptRecord, origin: int, step: int) -> list[str]:
    """How the replay's settings and machine differ from those that trained `step`."""
    trained = [a for a in past.record["attempts"] if a.get("from_step") is not None]
    until = [a for a in trained if (a["from_step"] or 0) < step]
    if not until:
        return []
    # Changes count from a checkpoint's settings, or without one from the run's newest.
    then = _settings([a for a in until if (a["from_step"] or 0) >= origin]) | _machine(until[-1])
    now = _settings([*(() if origin else trained), replay]) | _machine(replay)
    names = [name for name in {**now, **then} if then.get(name) != now.get(name)]
    if not names:
        return []
    listed = ", ".join(name.removeprefix("run.") for name in names)
    return [f"The replay differs from the attempt that trained this step in: {listed}."]


def _settings(attempts: list[AttemptRecord]) -> dict[str, object]:
    changes = (item for attempt in attempts for item in attempt.get("changes", {}).items())
    return {name: change.get("to") for name, change in changes if name != "run.world_size"}


def _machine(attempt: AttemptRecord) -> dict[str, object]:
    return {
        "the process count": attempt.get("world_size"),
        "the device": attempt.get("device"),
        "the thread count": attempt.get("threads"),
        "the version of torch": attempt.get("versions", {}).get("torch"),
    }
