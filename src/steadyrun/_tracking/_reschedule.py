"""A new learning rate or schedule, at the position that the run has reached."""

from __future__ import annotations

import copy
import warnings
from typing import cast

from torch.optim.lr_scheduler import ReduceLROnPlateau

from steadyrun import console
from steadyrun._changes import Change
from steadyrun._nested import StateDict, same
from steadyrun._tracking._as_built import Compared
from steadyrun._tracking._optimizers import OptimizerAdapter
from steadyrun._tracking._schedulers import SchedulerAdapter
from steadyrun._tracking._trees import find
from steadyrun.errors import ChangeError

_RATES = {"lr", "initial_lr", "base_lrs", "_last_lr"}


def edit(compared: list[Compared]) -> None:
    """Correct the edits, which hold each changed setting as it is at step 0.

    This steps the schedulers, so restore them and their optimizers next.
    """
    schedulers = [one for one in compared if isinstance(one.adapter, SchedulerAdapter)]
    for one in compared:
        if isinstance(one.adapter, OptimizerAdapter):
            groups = one.adapter.optimizer.param_groups
            own = [s for s in schedulers if _adapter(s).groups() is groups]
            _edit(one, own)


def _edit(optimizer: Compared, schedulers: list[Compared]) -> None:
    stepped = [s for s in schedulers if not isinstance(s.adapter.core, ReduceLROnPlateau)]
    changed = any(one.changed for one in (optimizer, *schedulers))
    by_hand = optimizer.built.set_by_hand.keys() & optimizer.changed.keys()
    for one in stepped:
        if one.built.has_trained and any(place[2] in _RATES for place in by_hand):
            raise _refusal(one, "the script also sets the rate by hand, between two phases")
    if len(schedulers) == len(stepped) == 1:
        # A lambda's constants are in no state, so only its values can show a change.
        if changed or (has_lambdas(stepped[0]) and optimizer.stored.causes):
            _replay(optimizer, stepped[0], changed)
    elif changed:
        for one in stepped:
            if any(not _RATES & set(place) for place in one.changed):
                raise _refusal(one, "its optimizer has another scheduler, and their order is lost")
        _scale(optimizer, schedulers)
    _extend(optimizer)


def _adapter(scheduler: Compared) -> SchedulerAdapter:
    return cast("SchedulerAdapter", scheduler.adapter)


def has_lambdas(scheduler: Compared) -> bool:
    return scheduler.adapter.role is not None and any("lr_lambdas" in p for p in scheduler.now)


def _replay(optimizer: Compared, scheduler: Compared, changed: bool) -> None:
    """Step the fresh scheduler to the stored position, and take the rates that it gives there."""
    with _adapter(scheduler).as_built():
        state, settings = _advanced(scheduler), optimizer.adapter.settings()
    then, now = (list(map(float, s["_last_lr"])) for s in (scheduler.state, state))
    if not changed and then == now:
        return
    scheduler.stored.edits = {(): state}
    own = optimizer.stored.edits
    for place, value in settings.items():
        if place[2] in _RATES or not same(value, optimizer.now.get(place)):
            own[place] = value
    counts = {p: count for p, count in scheduler.then.items() if p[-1] == "last_epoch"}
    is_unstepped = all(find(scheduler.state, p) == count for p, count in counts.items())
    for group, (old, new) in enumerate(zip(then, now, strict=False)):
        place = ("param_groups", group, "lr")
        if counts and is_unstepped:  # it has not seen a rate that the script set before the loop
            old, new = optimizer.then.get(place, old), optimizer.now.get(place, new)
        if old and (stored := float(find(optimizer.state, place))) != old:
            own[place] = stored * new / old  # the loop has lowered it by hand since


def _scale(optimizer: Compared, schedulers: list[Compared]) -> None:
    """Whatever has lowered the rate so far, such as a plateau, keeps its share."""
    for group in sorted({cast("int", place[1]) for place in optimizer.now}):
        place = ("param_groups", group, "lr")
        if change := _new_base_rate(optimizer, group):
            rate = _in_proportion(find(optimizer.state, place), change.old, change.new)
            optimizer.stored.edits[place] = rate
            for scheduler in schedulers:
                scheduler.stored.edits["_last_lr", group] = rate


def _extend(optimizer: Compared) -> None:
    """Carry the edits over to what training added: an `initial_lr`, and whole groups."""
    edits = optimizer.stored.edits
    first, built = ("param_groups", 0), {place[1] for place in optimizer.now}
    for index, group in enumerate(find(optimizer.state, first[:1]) or ()):
        place = ("param_groups", index)
        change = _new_base_rate(optimizer, index if index in built else 0)
        if change and "initial_lr" in group and (*place, "initial_lr") not in optimizer.now:
            rate = _in_proportion(group["initial_lr"], change.old, change.new)
            edits[(*place, "initial_lr")] = rate
        if index in built:
            continue
        for changed, (_, old, new) in optimizer.changed.items():  # it took the same defaults
            if changed[:2] == first and same(find(group, changed[2:]), old):
                edits.setdefault((*place, *changed[2:]), new)
        old = float(find(optimizer.state, (*first, "lr")) or 0)
        if (new := edits.get((*first, "lr"), old)) != old:
            rate = edits[(*place, "lr")] = _in_proportion(group["lr"], old, new)
            console.warn(
                "Training added group %d to %s. Its rate follows the first group's, from %g to %g.",
                *(index, optimizer.adapter.name, group["lr"], rate),
            )


def _new_base_rate(optimizer: Compared, group: int) -> Change | None:
    changes = (optimizer.changed.get(("param_groups", group, key)) for key in ("initial_lr", "lr"))
    return next(filter(None, changes), None)


def _in_proportion(stored: float, old: float, new: float) -> float:
    return new if float(stored) == old or not old else float(stored) * new / old


def _advanced(scheduler: Compared) -> StateDict:
    fresh, stored = scheduler.adapter.core, _position(scheduler.state)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about stepping before the optimizer
            for _ in range(int(stored["last_epoch"] - _position(fresh.state_dict())["last_epoch"])):
                fresh.step()
    except (KeyError, TypeError, ValueError) as error:
        raise _refusal(scheduler, f"stepping it there failed: {error}") from error
    reached = _position(fresh.state_dict())
    counted = all(reached.get(key) == stored.get(key) for key in _adapter(scheduler).counters)
    if not counted or isinstance(stored.get("T_cur"), float):
        raise _refusal(scheduler, "it was stepped with an explicit epoch")
    return copy.deepcopy(dict(fresh.state_dict()))


def _position(state: StateDict) -> StateDict:
    chained = "last_epoch" not in state and "_schedulers" in state
    return _position(state["_schedulers"][0]) if chained else state


def _refusal(scheduler: Compared, reason: str) -> ChangeError:
    return ChangeError(
        f"The new learning rate or schedule cannot take effect at the position of "
        f"{scheduler.adapter.name}: {reason}. Put the settings back, or use a new folder."
    )
