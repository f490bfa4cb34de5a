"""An object's values as the script built it, then and now.

Comparing the two tells the user's changes from training's own, such as a decayed rate.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch

from steadyrun._changes import UNSET, Change
from steadyrun._format import Place
from steadyrun._nested import StateDict, same
from steadyrun._secrets import hide_known
from steadyrun._tensors import fingerprint
from steadyrun._tracking._adapter import Adapter, Settings
from steadyrun._tracking._secrets import secrets_among
from steadyrun._tracking._stored import Stored
from steadyrun._tracking._summaries import is_plain, summary
from steadyrun._tracking._trees import find

_LARGE = 2**20  # bytes
_STRIDE = 509  # a prime, and less than most rows of a large weight


class AsBuilt:
    def __init__(self, adapter: Adapter, by_sample: Mapping[str, str]) -> None:
        """`by_sample` is an earlier start's. It spares reading the large weights that training is
        about to overwrite, whose difference could only be listed.
        """
        self._adapter = adapter
        values = adapter.settings()
        self.secrets = secrets_among(values)
        values |= {place: hide_known(value) for place, value in self.secrets.items()}
        samples = {p: _sample(p, values[p]) for p in adapter.trained() if _is_large(values.get(p))}
        known = {place: by_sample[one] for place, one in samples.items() if one in by_sample}
        self.summaries: Settings = {p: known.get(p) or summary(v) for p, v in values.items()}
        self.by_sample = {sample: self.summaries[place] for place, sample in samples.items()}
        self.plain = {place for place, value in values.items() if is_plain(value)}
        self.in_force = self.summaries  # what checkpoints note: for state, the first start's
        self.values: Settings | None = None
        self.has_trained = False  # in a phase that has ended
        self.set_by_hand: Settings = {}  # between two phases
        self._after_phase: Settings | None = None

    def end_phase(self) -> None:
        self.has_trained = True
        if self._adapter.role == "optimizer":
            self._after_phase = self._adapter.settings()

    def begin_phase(self) -> None:
        """A rate that the script has set since the last phase is a setting of this one."""
        before, self._after_phase = self._after_phase, None
        if before is not None:
            values = self._adapter.settings().items()
            new = {p: value for p, value in values if p in before and not same(before[p], value)}
            new = {place: value for place, value in new.items() if place in self.summaries}
            self.summaries, self.in_force = self.summaries | new, self.in_force | new
            self.set_by_hand |= new

    def keep_values(self, is_wanted: Callable[[Place], bool]) -> None:
        """Before the first restore overwrites them, copy those that may have to take effect."""
        if self.values is None:
            values = self._adapter.settings().items()
            self.values = {place: _copy(value) for place, value in values if is_wanted(place)}


class Compared:
    def __init__(self, adapter: Adapter, built: AsBuilt, stored: Stored, record: StateDict) -> None:
        self.adapter, self.built, self.stored = adapter, built, stored
        self.now = built.summaries
        self.then = {place: summary(value) for place, value in record["as_built"].items()}
        both = self.then.keys() & self.now.keys()
        self._take_secrets()
        places = [
            place
            for place in self.then | self.now
            if place in both or (record["is_whole"] and adapter.counts_on_one_side(place))
        ]
        pairs = {p: (self.then.get(p, UNSET), self.now.get(p, UNSET)) for p in places}
        self.changed = {
            place: Change(adapter.name_of(place), old, new)
            for place, (old, new) in pairs.items()
            if not same(old, new)
        }

    def _take_secrets(self) -> None:
        """From the script, unless training has put something else in their place."""
        for place, secret in self.built.secrets.items():
            if same(self.reached(place), self.then.get(place, self.now[place])):
                self.stored.edits[place] = secret

    @cached_property
    def state(self) -> Any:
        """As stored. An optimizer's has only its groups."""
        reader, name = self.stored.reader, self.adapter.name
        if self.adapter.kind != "optimizer":
            return reader.read(name)
        has_groups = "param_groups" in reader.outline(name)
        return {"param_groups": reader.read(name, "param_groups") if has_groups else []}

    def reached(self, place: Place) -> Any:
        """The summary of the stored value."""
        value = find(self._outline, place, UNSET)
        return summary(value if is_plain(value) else find(self.state, place))

    def has_moved(self, place: Place) -> bool:
        return not same(self.reached(place), self.changed[place].old)

    def new_value(self, place: Place) -> object:
        return self.built.set_by_hand.get(place, (self.built.values or {}).get(place, UNSET))

    @cached_property
    def _outline(self) -> object:
        return self.stored.outline()


def _is_large(value: object) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and value.nbytes >= _LARGE


def _sample(place: Place, weight: torch.Tensor) -> str:
    return fingerprint([place, weight.shape, weight.flatten()[::_STRIDE]])


def _copy(value: object) -> object:
    return value.detach().clone() if torch.is_tensor(value) else copy.deepcopy(value)
