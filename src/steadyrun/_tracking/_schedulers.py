"""Learning-rate schedulers, whose `load_state_dict` takes any state without a word."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from steadyrun import _torch_private
from steadyrun._changes import Change
from steadyrun._format import Place
from steadyrun._nested import StateDict
from steadyrun._tracking._adapter import Adapter, Settings, Types
from steadyrun._tracking._optimizers import hyperparameters
from steadyrun._tracking._stored import Stored
from steadyrun.errors import ChangeError


class SchedulerAdapter(Adapter):
    adapts: Types = LRScheduler
    kind = "scheduler"
    role = "scheduler"
    follows_config = True
    counters: tuple[str, ...] = ("last_epoch", "_step_count")  # each step() adds one to these

    def capture(self) -> Any:
        return _torch_private.without_anneal_func(super().capture())

    def settings(self) -> Settings:
        return dict(hyperparameters(self.capture(), ()))

    def counts_on_one_side(self, place: Place) -> bool:
        return "milestones" in place[:-1]  # any other comes from another torch

    def notes(self) -> str:
        return _make(self.core)

    def check(self, stored: Stored) -> list[Change]:
        if stored.notes not in (None, now := self.notes()):
            raise ChangeError(
                f"{self.name} was a {stored.notes}, and now is a {now}, which cannot go on from "
                "its state. Build it as before, or use a new folder and sr.load_weights."
            )
        return []

    def note_as_built(self) -> None:
        groups = [{**group, "params": None} for group in self.groups()]
        self._built = copy.deepcopy((self.capture(), groups))

    @contextmanager
    def as_built(self) -> Iterator[None]:
        """Take it and its optimizer's groups back to their start, from wherever they have got."""
        state, built = copy.deepcopy(self._built)
        groups = self.groups()
        added = groups[len(built) :]
        del groups[len(built) :]
        for group, values in zip(groups, built, strict=True):
            for key in values.keys() - {"params"}:
                if torch.is_tensor(group.get(key)) and torch.is_tensor(values[key]):
                    group[key].detach().copy_(values[key])
                else:
                    group[key] = values[key]
        self.core.load_state_dict(state)
        try:
            yield
        finally:
            groups += added

    def groups(self) -> list[StateDict]:
        return getattr(getattr(self.core, "optimizer", None), "param_groups", [])


def _make(scheduler: object) -> str:
    """By torch's classes, so that renaming one's own stops no run."""
    bases = (c.__name__ for c in type(scheduler).__mro__ if c.__module__.startswith("torch."))
    name = next(bases, "LRScheduler")
    parts = _torch_private.inner_schedulers(scheduler)
    return f"{name}({', '.join(map(_make, parts))})" if parts else name
