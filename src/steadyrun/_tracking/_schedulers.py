"""Learning-rate schedulers, whose `load_state_dict` takes any state without a word."""

from __future__ import annotations

from typing import Any

from steadyrun import _torch_private
from steadyrun._tracking._tracked import Tracked
from steadyrun.errors import ChangeError


class TrackedScheduler(Tracked):
    kind = "scheduler"

    def get(self) -> Any:
        return _torch_private.without_anneal_func(super().get())

    def notes(self) -> str:
        return _make(self.obj)

    def check_make(self, notes: str | None) -> None:
        if notes not in (None, now := self.notes()):
            raise ChangeError(
                f"{self.name} was a {notes}, and now is a {now}, which cannot go on from its "
                "state. Build it as before, or use a new folder and sr.load_weights."
            )


def _make(scheduler: Any) -> str:
    """By torch's classes, so that renaming one's own stops no run."""
    bases = (c.__name__ for c in type(scheduler).__mro__ if c.__module__.startswith("torch."))
    name = next(bases, "LRScheduler")
    parts = _torch_private.inner_schedulers(scheduler)
    return f"{name}({', '.join(map(_make, parts))})" if parts else name
