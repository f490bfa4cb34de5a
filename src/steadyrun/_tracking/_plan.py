"""The one rule for what the script builds differently than at the first start.

State comes back as stored, unless `allow_change` names it. A setting is refused until it is
allowed, and then takes effect, where `load_state_dict` would have overwritten it.
"""

from __future__ import annotations

from functools import partial

from steadyrun._changes import UNSET, Change, refusal, unexplained
from steadyrun._format import Place
from steadyrun._tracking._as_built import Compared
from steadyrun.config import Config

SCHEDULED = ("optimizer", "scheduler")
_REPEAT_THE_RATE = {"initial_lr", "_last_lr", "base_lrs"}
_LIMITS = {"run.epochs", "run.steps"}
_ABOUT_IDS = (
    "An id or a clock, which differs at every start, is no setting. Keep it in a tracked dict, "
    "which comes back as stored."
)


class Plan:
    """Decides on every difference, and leaves the new values in each object's `stored.edits`."""

    def __init__(self, compared: list[Compared], *, is_new_rank: bool) -> None:
        self.changes: list[Change] = []
        self.stays: dict[str, dict[Place, Change]] = {}
        self._is_new_rank = is_new_rank
        self._refused: list[Change] = []
        self._advice: list[str] = []
        for one in compared:
            one.built.keep_values(partial(_may_take_effect, one))
            self.stays[one.adapter.name] = {}
            self.changes += one.adapter.check(one.stored)
            for place in one.changed:
                self._decide(one, place)
        if self._refused:
            stored = compared[0].stored
            source = stored.reader.manifest.folder.parents[1]
            raise refusal(self._refused, stored.allowed, source, dict.fromkeys(self._advice))

    def _decide(self, one: Compared, place: Place) -> None:
        change, adapter = one.changed[place], one.adapter
        has_moved = partial(one.has_moved, place)
        # Only its full name starts anew what training has worked on.
        is_spelled_out = change.name in one.stored.allowed
        if adapter.role in SCHEDULED:
            one.stored.edits[place] = one.new_value(place)
            if _REPEAT_THE_RATE.isdisjoint(place):
                (self.changes if _is_permitted(one, change) else self._refused).append(change)
            return
        if not (_is_plain(one, place) and adapter.is_setting(change.new, has_moved)):
            is_named = one.stored.is_named(change.name) or _is_the_configs(one, place)
            takes_effect = is_spelled_out or (is_named and not has_moved())
        elif self._is_new_rank:  # it is compared with rank 0, and may well hold its own number
            takes_effect = is_spelled_out or not has_moved()
        else:
            takes_effect = is_spelled_out or (_is_permitted(one, change) and not has_moved())
            if not takes_effect:
                self._refuse(one, place)
        if takes_effect:
            one.stored.edits[place] = one.new_value(place)
            self.changes.append(change)
        else:
            self.stays[adapter.name][place] = change
            one.stored.stays.append(change)

    def _refuse(self, one: Compared, place: Place) -> None:
        change = one.changed[place]
        self._refused.append(change)
        if one.has_moved(place):
            self._advice.append(
                f"{change.name} now starts at {change.new!r}, but training has moved it on to "
                f"{one.reached(place)!r}. Allowing it by its full name starts it anew."
            )
        if not one.adapter.follows_config:
            self._advice.append(_ABOUT_IDS)


def _is_plain(one: Compared, place: Place) -> bool:
    return place in one.built.plain or one.changed[place].new is UNSET


def _may_take_effect(one: Compared, place: Place) -> bool:
    is_value = one.adapter.kind == "value"
    is_named = one.stored.is_named(one.adapter.name_of(place)) if one.stored.allowed else False
    return is_named or _is_the_configs(one, place) or (place in one.built.plain and not is_value)


def _is_the_configs(one: Compared, place: Place) -> bool:
    """Whether the script tracks its config, and this is one of the changes accepted for that."""
    if not isinstance(one.adapter.obj, Config):
        return False
    key = ".".join(map(str, place))
    return any(f"{key}.".startswith(f"{cause.name}.") for cause in one.stored.causes)


def _is_permitted(one: Compared, change: Change) -> bool:
    """Optimizers and their like hold nothing but hyperparameters, which the config may feed."""
    causes = {cause.name for cause in one.stored.causes}
    if one.adapter.follows_config and causes - _LIMITS:
        return True
    is_stretched = one.adapter.role == "scheduler" and bool(causes)
    return is_stretched or not unexplained([change], one.stored.causes, one.stored.allowed)
