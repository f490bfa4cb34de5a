"""Makes changed hyperparameters take effect, where `load_state_dict` would overwrite them.

A checkpoint notes each object's settings as the script built it. Comparing those with how it is
built now tells the user's changes from training's own, such as a decayed rate.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from steadyrun.checkpoint._values import Place, describe
from steadyrun.errors import ChangeError
from steadyrun.run._changes import UNSET, Change
from steadyrun.run._tracked import Tracked, find

Settings = dict[Place, Any]

_SCALARS = (bool, int, float, str, type(None))
_MOST_SETTINGS = 256  # of an object of unknown kind: beyond that it holds data, not settings
_RATES = ("lr", "initial_lr")


def settings(tracked: Tracked) -> Settings:
    """The plain values in an object's state, by place."""
    if tracked.kind in ("module", "trainable", "generator"):
        return {}
    if tracked.kind == "optimizer":
        groups = [{**g, "params": None, "param_names": None} for g in tracked.obj.param_groups]
        return dict(_scalars(groups, ("param_groups",), tensors=True))
    if tracked.kind == "scheduler":
        return dict(_scalars(tracked.get(), (), tensors=True))
    found = _scalars(tracked.get(), (), tensors=False)
    return dict(pair for _, pair in zip(range(_MOST_SETTINGS), found, strict=False))


def _scalars(value: Any, place: Place, *, tensors: bool) -> Iterator[tuple[Place, Any]]:
    if isinstance(value, np.generic) or (tensors and torch.is_tensor(value) and value.numel() == 1):
        value = value.item()
    if type(value) in _SCALARS or (type(value) is tuple and {*map(type, value)} <= {*_SCALARS}):
        yield place, value
    elif isinstance(value, (dict, list)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _scalars(item, (*place, key), tensors=tensors)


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


@dataclass
class Compared:
    tracked: Tracked
    then: Settings
    now: Settings
    stored: Any  # an outline, but whole for optimizers' groups and for schedulers

    def __post_init__(self) -> None:
        # A setting that only one side has comes from another torch, except among milestones.
        places = [p for p in self.then | self.now if "milestones" in p[:-1]]
        places += [place for place in self.now if place in self.then]
        pairs = {p: (self.then.get(p, UNSET), self.now.get(p, UNSET)) for p in places}
        self.changed = {p: (old, new) for p, (old, new) in pairs.items() if _differ(old, new)}

    def changes(self) -> Iterator[Change]:
        many = self.tracked.kind == "optimizer" and len(self.tracked.obj.param_groups) > 1
        for place, (old, new) in self.changed.items():
            if self.tracked.kind == "optimizer":
                place = place[1:] if many else place[2:]
            if not any(key == "initial_lr" or str(key).endswith("_last_lr") for key in place):
                yield Change(".".join(map(str, (self.tracked.name, *place))), old, new)


def plan(compared: list[Compared], config_changes: list[Change]) -> Plan:
    """This advances fresh schedulers, so it must come just before loading."""
    result = Plan()
    for one in compared:
        if one.tracked.kind in ("optimizer", "scheduler", "ema", "scaler") or config_changes:
            result.edits[one.tracked.name] = _untouched_by_training(one, config_changes)
            if one.tracked.kind not in ("optimizer", "scheduler"):
                one.changed = {p: one.changed[p] for p in result.edits[one.tracked.name]}
            result.changes += one.changes()
    for optimizer in (one for one in compared if one.tracked.kind == "optimizer"):
        schedulers = [
            one
            for one in compared
            if one.tracked.kind == "scheduler"
            and one.tracked.obj.optimizer is optimizer.tracked.obj
        ]
        # A lambda's constants are not in any state, so they may have changed with the config.
        hidden = config_changes and any("lr_lambdas" in p for one in schedulers for p in one.now)
        if hidden or any(one.changed for one in (optimizer, *schedulers)):
            _retune(optimizer, schedulers, result.edits)
    return result


def _untouched_by_training(one: Compared, config_changes: list[Change]) -> Settings:
    edits = {}
    for place, (old, new) in one.changed.items():
        stored = find(one.stored, place)
        if one.tracked.kind in ("optimizer", "scheduler") or not _differ(stored, old):
            edits[place] = new
        elif any((change.old, change.new) == (old, new) for change in config_changes):
            raise ChangeError(
                f"{describe((one.tracked.name, *place))} now starts at {new!r} instead of {old!r}, "
                f"but training has moved it on to {stored!r}, so the change cannot take effect. "
                "Put the setting back, or use a new folder."
            )
    return edits


def _retune(optimizer: Compared, schedulers: list[Compared], edits: dict[str, Settings]) -> None:
    own = edits[optimizer.tracked.name]
    if schedulers and not any(isinstance(s.tracked.obj, ReduceLROnPlateau) for s in schedulers):
        for scheduler in schedulers:
            edits[scheduler.tracked.name] = {(): _advanced(scheduler)}
        for place, value in settings(optimizer.tracked).items():
            if place[2] in _RATES or _differ(value, optimizer.now.get(place)):
                own[place] = value
        return
    if moved := [s for s in schedulers if not isinstance(s.tracked.obj, ReduceLROnPlateau)]:
        raise _cannot_advance(moved[0], "it shares its optimizer with a ReduceLROnPlateau")
    # Whatever has lowered the rate so far, such as a plateau, keeps its share.
    for place, (old, new) in optimizer.changed.items():
        if (
            place[2] == "lr"
            and old
            and _differ(stored := float(find(optimizer.stored, place)), old)
        ):
            own[place] = stored * new / old
    for scheduler in schedulers:
        for place, rate in own.items():
            if place[2] == "lr":
                edits[scheduler.tracked.name]["_last_lr", place[1]] = rate


def _advanced(scheduler: Compared) -> dict[str, Any]:
    """The state of the fresh scheduler, once stepped to where the stored one stands."""
    fresh: LRScheduler = scheduler.tracked.obj
    stored = _position(scheduler.stored)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about stepping before the optimizer
            for _ in range(int(stored["last_epoch"] - _position(fresh.state_dict())["last_epoch"])):
                fresh.step()
    except (KeyError, TypeError, ValueError) as error:
        raise _cannot_advance(scheduler, f"stepping it there failed: {error}") from error
    reached = _position(fresh.state_dict())
    counted = all(reached.get(key) == stored.get(key) for key in ("last_epoch", "_step_count"))
    if not counted or isinstance(stored.get("T_cur"), float):
        raise _cannot_advance(scheduler, "it was stepped with an explicit epoch")
    return copy.deepcopy(fresh.state_dict())


def _position(state: dict[str, Any]) -> dict[str, Any]:
    chained = "last_epoch" not in state and "_schedulers" in state
    return _position(state["_schedulers"][0]) if chained else state


def _cannot_advance(scheduler: Compared, reason: str) -> ChangeError:
    return ChangeError(
        f"The new learning rate or schedule cannot take effect at the position of "
        f"{scheduler.tracked.name}: {reason}. Put the settings back, or use a new folder."
    )


def _differ(a: Any, b: Any) -> bool:
    return torch.is_tensor(a) or bool(a != b and repr(a) != repr(b))  # NaN equals NaN
