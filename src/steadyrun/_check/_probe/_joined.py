"""A step as all ranks took it together, which can be compared with another process count's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from steadyrun._check._orders import Digests
from steadyrun._check._probe._digests import by_key
from steadyrun._tensors import whole
from steadyrun.dist import Team
from steadyrun.metrics import mean


def batches(payload: Any, team: Team, *, are_microbatches: bool) -> Digests:
    mine = [by_key(batch) for batch in (payload if are_microbatches else [payload])]
    numbered = enumerate(team.exchange(mine))
    return {
        f"[{turn * team.size + rank}]{key}": digest
        for rank, theirs in numbered
        for turn, batch in enumerate(theirs)
        for key, digest in batch.items()
    }


def metrics(logged: Mapping[str, list[Any]], team: Team) -> dict[str, Digests]:
    values: dict[str, list[float]] = {}
    for theirs in team.exchange({key: list(map(float, got)) for key, got in logged.items()}):
        for key, got in theirs.items():
            values.setdefault(key, []).extend(got)
    return {key: by_key(mean(got, exact=True)) for key, got in values.items()}


def tracked(states: Mapping[str, object], team: Team) -> dict[str, Digests]:
    """Ranks may hold different keys, as of a ZeroRedundancyOptimizer. This rank's own win."""
    mine = {name: by_key(_gathered(state)) for name, state in states.items()}
    others: dict[str, Digests] = {name: {} for name in mine}
    for theirs in team.exchange(mine):
        for name, digests in theirs.items():
            others[name] |= digests
    return {name: others[name] | digests for name, digests in mine.items()}


def _gathered(value: Any) -> object:
    if isinstance(value, dict):
        return {key: _gathered(item) for key, item in value.items()}
    return list(map(_gathered, value)) if type(value) in (list, tuple) else whole(value)
