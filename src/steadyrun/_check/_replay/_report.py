"""What a replay found, put together from what each rank saw. Its fields are the JSON's keys."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from steadyrun._check._replay._history import Comparison
from steadyrun._check._replay._orders import MINUS_INFINITY, NAN
from steadyrun._check._replay._past import not_finite
from steadyrun._check._trace import Event, Moment, Trace
from steadyrun.metrics import Row


@dataclass
class Samples:
    """Those of one batch."""

    rank: int
    batch: int  # among this rank's in the step
    loader: int  # in a tuple of them
    indices: list[Any] | None
    positions: list[int] | None  # for a stream: in this rank's epoch, from 0
    whole_dataset_indices: list[int] | None  # if the dataset is a Subset


@dataclass
class BadInput:
    rank: int
    batch: int
    loader: int
    part: str
    value: str
    samples: list[Any] | None  # their indices or positions; None if that cannot be told
    rows: list[int]  # along the part's first dimension


@dataclass
class BadModule:
    rank: int
    name: str | None  # None for code outside all modules
    type: str | None
    what: Literal["output", "gradient"]
    value: str
    came_in: bool  # its input, or the gradient of its output, was not finite already
    operation: str | None = None  # the first whose gradient was not finite


@dataclass
class Gradient:
    name: str
    norm: float
    before: float | None


@dataclass
class Report:
    step: int
    epoch: int | None
    ranks: int
    finite: bool  # the loss, what it logged, the gradients and the weights
    overflow: bool  # only the gradients were not, and a GradScaler skipped them
    raised: str | None  # the exception that ended it
    logged: Row
    samples: list[Samples]
    bad_inputs: list[BadInput]
    module: BadModule | None
    bad_weights: str | None  # the first of them, after the step
    diverged_at: int | None  # the first replayed step that left such weights
    gradients: list[Gradient]  # the largest first
    step_before: int | None
    from_step: int = 0
    history: Comparison = field(default_factory=lambda: Comparison(None))
    batch_file: str | None = None
    rollback: str | None = None
    warnings: list[str] = field(default_factory=list)


def report_on(step: int, before: int, trace: Trace, layers: Moment) -> Report:
    """`layers` are the findings of a start that watched the modules, which may be this one."""
    found = dict(sorted(trace.findings.items()))
    ended = trace.steps.get(step, {}).get(0, {"row": {}, "weights": None})
    norms, earlier = (_norms(found, key) for key in ("gradients", "gradients_before"))
    has_bad_loss = any(one.get("has_bad_loss") for one in found.values())
    has_bad_gradient = not all(map(math.isfinite, norms.values()))
    is_scaled = any(one.get("is_scaled") for one in found.values())
    overflow = is_scaled and has_bad_gradient and not (has_bad_loss or ended["weights"])
    finite = not (has_bad_loss or has_bad_gradient or ended["weights"] or not_finite(ended["row"]))

    outputs = _new(layers, "outputs", "name")
    outputs.sort(key=lambda one: (one["came_in"], one["order"]))  # where it began, on any rank
    worse = [one for one in outputs if one["value"] != MINUS_INFINITY]
    # Masks are made of -inf. It is blamed only for a loss that nothing else has spoilt.
    blames_masks = has_bad_loss and (not worse or worse[0]["came_in"])
    outputs = outputs if blames_masks else worse
    backward = [one["backward"] | {"rank": r} for r, one in layers.items() if one.get("backward")]
    backward = [
        one for one in backward if has_bad_gradient and (one["value"] == NAN or not overflow)
    ]
    # The validation that follows a bad update comes later than its cause.
    first = min([*outputs[:1], *backward], key=lambda one: one["order"], default=None)

    inputs = _new(found, "inputs", "part")
    worse = [one for one in inputs if one["value"] != MINUS_INFINITY]
    bad_steps = (number for number, moment in trace.steps.items() if moment[0]["weights"])
    gradients = [Gradient(name, norm, earlier.get(name)) for name, norm in norms.items()]
    return Report(
        step=step,
        epoch=next((one.get("epoch") for one in found.values()), None),
        ranks=trace.start[0]["ranks"],
        finite=finite,
        overflow=overflow,
        raised=next((halt["error"] for halt in trace.halts.values() if "error" in halt), None),
        logged={key: value for key, value in ended["row"].items() if key != "step"},
        samples=[Samples(rank, **s) for rank, one in found.items() for s in one.get("samples", ())],
        bad_inputs=[BadInput(**one) for one in (worse or (inputs if blames_masks else []))],
        module=BadModule(**{k: v for k, v in first.items() if k != "order"}) if first else None,
        bad_weights=ended["weights"],
        diverged_at=min(bad_steps, default=None),
        gradients=sorted(gradients, key=_size, reverse=True),
        step_before=before if before in trace.steps else None,
    )


def _new(findings: Moment, kind: str, place: str) -> list[Event]:
    """All ranks' values that are not finite, but for infinities that the step before had too."""
    seen = (flaw for one in findings.values() for flaw in one.get(f"{kind}_before", ()))
    usual = {(flaw[place], flaw["value"]) for flaw in seen if flaw["value"] != NAN}
    flaws = (flaw | {"rank": rank} for rank, one in findings.items() for flaw in one.get(kind, ()))
    return [flaw for flaw in flaws if (flaw[place], flaw["value"]) not in usual]


def _norms(findings: Moment, key: str) -> dict[str, float]:
    parts: dict[str, list[Sequence[float]]] = {}
    for one in findings.values():
        for name, part in one.get(key, {}).items():
            parts.setdefault(name, []).append(part)
    # Each rank has the norm of its shard, and several may hold the same one.
    return {
        name: math.sqrt(sum(norm * norm * shards for norm, shards in each) / len(each))
        for name, each in parts.items()
    }


def _size(gradient: Gradient) -> tuple[float, ...]:
    sizes = gradient.norm, gradient.before or 0.0
    return tuple(math.inf if math.isnan(size) else size for size in sizes)
