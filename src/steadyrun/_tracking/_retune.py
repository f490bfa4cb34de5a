"""Makes changed settings take effect, where `load_state_dict` would overwrite them."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any

import torch

from steadyrun import console
from steadyrun._changes import Change
from steadyrun._format import Place
from steadyrun._tracking import _causes, _reschedule
from steadyrun._tracking._as_built import ARRAYS, Compared, Settings, differ
from steadyrun._tracking._tracked import find
from steadyrun.errors import ChangeError

SCHEDULED = ("optimizer", "scheduler")
# Like those, these hold only settings as built. Other objects may hold data, such as a random
# split or an id, which differs each time the script runs and must come from the checkpoint.
_ALL_SETTINGS = ("ema", "scaler")


@dataclass
class Plan:
    """Values to put into each object's stored state before it is loaded."""

    compared: list[Compared]
    causes: list[Change]
    changes: list[Change] = field(default_factory=list)
    edits: dict[str, Settings] = field(default_factory=dict)
    stays: dict[str, Settings] = field(default_factory=dict)  # as built then, and still in force

    @property
    def may_call_lambdas(self) -> bool:
        has_lambdas = any(map(_reschedule.has_lambdas, self._of_kind("scheduler")))
        return has_lambdas and bool(self.causes or self.changes)

    def reschedule(self) -> None:
        """This steps fresh schedulers, so load them next."""
        for optimizer in self._of_kind("optimizer"):
            schedulers = self._of_kind("scheduler")
            own = [one for one in schedulers if one.tracked.obj.optimizer is optimizer.tracked.obj]
            _reschedule.edit(optimizer, own, self.edits, lambdas_may_differ=bool(self.causes))

    def apply(self, name: str, stored: Any) -> Any:
        for place, value in self.edits.get(name, {}).items():
            if not place:
                stored = value
            elif (parent := find(stored, place[:-1])) is not None:
                old = find(parent, place[-1:])
                keeps_type = torch.is_tensor(old) and not torch.is_tensor(value)
                parent[place[-1]] = torch.full_like(old, value) if keeps_type else value
        return stored

    def _of_kind(self, kind: str) -> list[Compared]:
        return [one for one in self.compared if one.tracked.kind == kind]


def plan(compared: list[Compared], causes: list[Change], allowed: list[str]) -> Plan:
    """`causes` are the changes accepted so far."""
    result = Plan(compared, list(causes))
    for one in compared:
        edits = result.edits[one.tracked.name] = {}
        stays = result.stays[one.tracked.name] = {}
        following = _causes.following(one.changed, causes)
        state = one.tracked.get() if one.changed and one.tracked.kind not in SCHEDULED else None
        for place, change in one.changed.items():
            # By its full name only: `model` or `model.*` may be meant for the config's section.
            is_meant = place in following or change.name in allowed
            if one.tracked.kind in SCHEDULED:
                edits[place] = change.new
            elif _takes_effect(one, place, causes, is_meant=is_meant):
                live = find(state, place)
                edits[place] = live.detach().clone() if torch.is_tensor(live) else copy.copy(live)
            else:
                stays[place] = change.old
                continue
            if not {"initial_lr", "_last_lr", "base_lrs"} & set(place):  # they repeat the rate
                result.changes.append(change)
    return result


def _takes_effect(one: Compared, place: Place, causes: list[Change], *, is_meant: bool) -> bool:
    change = one.changed[place]
    has_key = bool(place) and isinstance(place[-1], str)
    may_be_meant = (has_key or not place) and _causes.repeats(change, causes)
    if differ(reached := one.reached(place), change.old):
        conflict = (
            f"{change.name} now starts at {change.new!r} instead of {change.old!r}, but training "
            f"has moved it on to {reached!r}, so the change cannot take effect."
        )
        if is_meant:
            raise ChangeError(f"{conflict} Put the setting back, or use a new folder.")
        if may_be_meant:
            console.warn("%s", conflict)
        return False
    if is_meant or one.tracked.kind in _ALL_SETTINGS:
        return True
    if isinstance(find(one.stored, place), ARRAYS):
        may_be_meant = bool(causes)
    elif has_key and isinstance(change.new, (int, float)):
        may_be_meant = True
    if may_be_meant:
        console.warn(
            "%s is built differently now (%r, and was %r), but the checkpoint's value stays. To "
            "take the new one, pass allow_change=[%r].",
            *(change.name, change.new, change.old, change.name),
        )
    return False
