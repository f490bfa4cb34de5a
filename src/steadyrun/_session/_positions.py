"""Stored positions in the data, kept until the script names the loader that they belong to.

A nested loop gets its loader only after the restore, and may get another one in each epoch.
"""

from __future__ import annotations

import weakref
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from steadyrun._collector import instances_of
from steadyrun._data import Parts
from steadyrun._format import Phase
from steadyrun._nested import StateDict
from steadyrun._session._loop import Data, dataset_length
from steadyrun.errors import UsageError

_LOADERS = (DataLoader, IterableDataset)


class Position:
    """Make this as the loop is entered, before the script can build an epoch's own loader."""

    def __init__(self, state: StateDict | None, settings: StateDict) -> None:
        self.state, self.settings = state, settings
        self._existing = [(weakref.ref(one), dataset_length(one)) for one in _all_loaders()]

    def may_be_of(self, data: Data) -> bool:
        """Between epochs: a loader that this epoch's code has built cannot be the one last read."""
        if self.state is None or data.loader is None:
            return False
        existing = [ref() for ref, _ in self._existing]
        # Not simply "is it among those": gc.freeze() hides objects, but never new ones.
        new = (one for one in _all_loaders() if not any(one is old for old in existing))
        outermost = _outermost(data.loader)
        return not any(one is outermost for one in new)

    def was_resized(self, data: Data) -> bool:
        """Whether this epoch's own code has changed the dataset's length, as in a curriculum."""
        return any(ref() is data.loader and then != data.length for ref, then in self._existing)


def loaders_built() -> list[tuple[int, int | None]]:
    """For `Phase.loaders`."""
    sizes = [
        (dataset_length(one), one.batch_size)
        for one in instances_of(DataLoader)
        if hasattr(one, "batch_size")
    ]
    return [(length, batch_size) for length, batch_size in sizes if length is not None]


def may_be_another(phase: Phase, settings: dict[str, Any]) -> bool:
    """Whether the script had a further loader with these settings, and may have turned to it."""
    then, now = ((s.get("dataset_length"), s.get("batch_size")) for s in (phase.settings, settings))
    return sum(one == now for one in phase.loaders) > (then == now)


def is_same(one: Data, other: Data) -> bool:
    def identity(data: Data) -> object:
        loaders = data.loader if type(data.loader) is tuple else (data.loader,)
        return [*map(id, loaders)], data.accumulate, data.sharded, data.microbatches, data.length

    return identity(one) == identity(other)


def refuse_a_shared_generator(old: Data, new: Data, is_tracked: Any) -> None:
    """A resume could not tell a new loader's own generator from one that outlives the loaders."""
    if _outermost(old.loader) is _outermost(new.loader):
        return
    shared = _generators(old.loader).keys() & (held := _generators(new.loader)).keys()
    if untracked := [held[key] for key in shared if not is_tracked(held[key])]:
        raise UsageError(
            f"This epoch's loader is a new one, but draws from the same "
            f"{type(untracked[0]).__name__} as the last one did, so a resume would lose that "
            "state. Add it to run.track(...), or build the loader before run.epochs."
        )


def _all_loaders() -> list[object]:
    return instances_of(*_LOADERS)


def _outermost(loader: object) -> object | None:
    """The first DataLoader or stream in `loader`, which may be a wrapper."""
    return next((p for p in Parts(loader).readers() if issubclass(type(p), _LOADERS)), None)


def _generators(loader: object) -> dict[int, object]:
    """Those that decide the order. A dataset's are seeded for each batch."""
    parts = Parts(loader)
    data = parts.generators(*(one.dataset for one in parts.loaders()))
    return {id(g): g for g in parts.generators(loader) if not any(g is other for other in data)}
