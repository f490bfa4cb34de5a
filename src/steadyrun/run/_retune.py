"""Makes changed settings take effect, where `load_state_dict` would overwrite them."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any

import torch

from steadyrun import console
from steadyrun.checkpoint._values import Place
from steadyrun.errors import ChangeError
from steadyrun.run import _causes, _changes, _reschedule
from steadyrun.run._as_built import Compared, Settings, differ
from steadyrun.run._changes import Change
from steadyrun.run._tracked import find
from steadyrun.run._tracked_modules import TrackedModule

# Everything that these hold as built is a setting. Other objects may hold data, such as a random
# split or an id, which differs each time the script runs and must come from the checkpoint.
_ALL_SETTINGS = ("optimizer", "scheduler", "ema", "scaler")


@dataclass
class Plan:
    """Values to put into each object's stored state before it is loaded."""

    changes: list[Change] = field(default_factory=list)
    edits: dict[str, Settings] = field(default_factory=dict)

    def apply(self, name: str, stored: Any) -> Any:
        for place, value in self.edits.get(name, {}).items():
            if not place:
                stored = value
            elif (parent := find(stored, place[:-1])) is not None:
                old = find(parent, place[-1:])
                keeps_type = torch.is_tensor(old) and not torch.is_tensor(value)
                parent[place[-1]] = torch.full_like(old, value) if keeps_type else value
        return stored


def plan(compared: list[Compared], causes: list[Change], allowed: list[str]) -> Plan:
    """`causes` are the changes accepted so far. This steps fresh schedulers, so load next."""
    result = Plan()
    for one in compared:
        edits = result.edits[one.tracked.name] = {}
        following = _causes.following(one.changed, causes)
        for place, change in one.changed.items():
            if _takes_effect(one, place, causes, allowed, follows=place in following):
                if isinstance(one.tracked, TrackedModule):
                    edits[place] = one.tracked.get()[str(place[0])].clone()
                else:
                    edits[place] = copy.copy(change.new)  # training may change a list in place
                if not {"initial_lr", "_last_lr", "base_lrs"} & set(place):  # they repeat the rate
                    result.changes.append(change)
    schedulers = [one for one in compared if one.tracked.kind == "scheduler"]
    for optimizer in (one for one in compared if one.tracked.kind == "optimizer"):
        its_own = [one for one in schedulers if one.tracked.obj.optimizer is optimizer.tracked.obj]
        _reschedule.edit(optimizer, its_own, result.edits, lambdas_may_differ=bool(causes))
    return result


def _takes_effect(
    one: Compared, place: Place, causes: list[Change], allowed: list[str], *, follows: bool
) -> bool:
    kind, change = one.tracked.kind, one.changed[place]
    if kind in ("optimizer", "scheduler"):
        return True
    named = _changes.is_allowed(change.name, [p for p in allowed if p.startswith(one.tracked.name)])
    if isinstance(one.tracked, TrackedModule):
        if causes and not (follows or named):
            _say_that_it_stays(change)
        return follows or named
    if differ(stored := find(one.stored, place), change.old):
        if follows:
            raise ChangeError(
                f"{change.name} now starts at {change.new!r} instead of {change.old!r}, but "
                f"training has moved it on to {stored!r}, so the change cannot take effect. Put "
                "the setting back, or use a new folder."
            )
        return False
    if follows or named or kind in _ALL_SETTINGS:
        return True
    may_be_a_setting = isinstance(change.new, (int, float)) or _causes.repeats(change, causes)
    if may_be_a_setting and place and isinstance(place[-1], str):
        _say_that_it_stays(change)
    return False


def _say_that_it_stays(change: Change) -> None:
    console.warn(
        "%s is built differently now (%r, and was %r), but the checkpoint's value stays. To take "
        "the new one, pass allow_change=[%r].",
        *(change.name, change.new, change.old, change.name),
    )
