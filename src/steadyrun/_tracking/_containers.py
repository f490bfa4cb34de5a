"""Tensors, arrays, containers and dataclasses, all restored in place."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from steadyrun._format import Place
from steadyrun._tracking._adapter import Adapter
from steadyrun._tracking._stored import Stored
from steadyrun._tracking._summaries import SCALARS
from steadyrun._tracking._trees import children, find, is_record, mismatch, put

_MUTABLE = (torch.Tensor, np.ndarray, dict, list, set, deque, bytearray)


class ContainerAdapter(Adapter):
    """What training changed in place is restored in place, so that other names for it still hold.

    What training replaced is replaced, since the script may still use the old object elsewhere.
    """

    kind = "value"

    @classmethod
    def accepts(cls, obj: object) -> bool:
        return isinstance(obj, _MUTABLE) or is_record(obj)

    def capture(self) -> object:
        return self.obj

    def is_setting(self, value: object, has_moved: Callable[[], bool]) -> bool:
        return False

    def note_as_built(self) -> None:
        self._as_built = dict(_mutables(self.obj, ()))

    def enter_loop(self) -> None:
        self._at_entry = dict(_mutables(self.obj, ()))

    def notes(self) -> dict[str, list[Place]]:
        """The places that hold the same object as at the first loop, or else as at this one."""
        built = [p for p, value in self._as_built.items() if find(self.obj, p) is value]
        entered = [p for p, value in self._at_entry.items() if find(self.obj, p) is value]
        known = set(built)
        return {"as_built": built, "at_entry": [place for place in entered if place not in known]}

    def bind(self, stored: Stored) -> bool:
        return stored.reader.bind(stored.shared, self.name, self._in_place(stored.notes))

    def _in_place(self, notes: dict[str, list[Place]]) -> dict[Place, Any]:
        built, at_entry = self._as_built, self._at_entry
        # What the script put there between two loops, it may now have put there again.
        again = [p for p in notes["at_entry"] if p in at_entry and at_entry[p] is not built.get(p)]
        return {p: built[p] for p in notes["as_built"] if p in built} | {
            p: at_entry[p] for p in again
        }

    def restore(self, stored: Stored) -> None:
        in_place = self._in_place(stored.notes)
        must_fit = in_place.keys() & set(stored.notes["as_built"]) - stored.edits.keys()
        built = {place: in_place[place] for place in must_fit}
        self._check_fit(stored.outline(), built)
        otherwise = self._sharded_room()

        def into(place: Place, like: torch.Tensor) -> torch.Tensor | None:
            live = in_place.get(place[1:])
            fits = torch.is_tensor(live) and not mismatch((), like, live)
            return live if fits else otherwise(place, like)

        state = stored.read(into)
        for place, live in built.items():
            if isinstance(array := find(state, place), np.ndarray) and not _fits(live, array):
                then, now = (f"{a.dtype} {list(a.shape)}" for a in (array, np.asarray(live)))
                raise self.misfit([f"{self.name_of(place)} was {then}, and now is {now}"])
        refill(state, [(find(state, place), live) for place, live in in_place.items()])

    def _check_fit(self, outline: object, built: dict[Place, object]) -> None:
        problems = [
            mismatch((self.name, *place), like, live)
            for place, live in built.items()
            if torch.is_tensor(like := find(outline, place)) and torch.is_tensor(live)
        ]
        if not isinstance(self.obj, np.ndarray) and _family(outline) != _family(self.obj):
            problems.append(f"it was a {type(outline).__name__}, not a {type(self.obj).__name__}")
        if any(problems):
            raise self.misfit(sorted(filter(None, problems)))


def refill(stored: object, pairs: list[tuple[Any, Any]]) -> object:
    """`stored`, in which the first of each pair has been poured into the second, if it fits.

    Wherever `stored` holds that first object, it then holds the second.
    """
    targets: dict[int, list[object]] = {}
    for part, live in pairs:
        if _fits(live, part):
            targets.setdefault(id(part), []).append(live)
    done: dict[int, tuple[object, object]] = {}  # with the part, so that its id is not used again

    def visit(part: object) -> object:
        if type(part) in SCALARS:
            return part
        if id(part) in done:
            return done[id(part)][1]
        lives = targets.get(id(part), [])
        done[id(part)] = part, lives[0] if lives else part
        moved = {key: new for key, old in children(part) if (new := visit(old)) is not old}
        if moved and isinstance(part, tuple):
            items = [moved.get(index, item) for index, item in enumerate(part)]
            done[id(part)] = part, tuple.__new__(type(part), items)
        else:
            for key, item in moved.items():
                put(part, key, item)
        for live in lives:
            _pour(part, live)
        return done[id(part)][1]

    return visit(stored)


def _pour(stored: Any, live: Any) -> None:
    if live is stored:
        return
    if isinstance(live, np.ndarray):
        live[...] = stored
    elif isinstance(live, torch.Tensor):
        live.detach().copy_(stored)
    elif isinstance(live, (dict, set)):
        live.clear()
        live.update(stored)
    elif is_record(live):
        for key, item in children(stored):
            put(live, key, item)
    else:
        live.clear()
        live.extend(stored)


def _fits(live: Any, stored: Any) -> bool:
    if not ContainerAdapter.accepts(live) or _family(live) != _family(stored):
        return False
    is_array = isinstance(live, (torch.Tensor, np.ndarray))
    return not is_array or (live.shape, live.dtype) == (stored.shape, stored.dtype)


def _family(value: object) -> str:
    return next((kind for kind in _MUTABLE if isinstance(value, kind)), type(value)).__name__


def _mutables(value: object, place: Place) -> Iterator[tuple[Place, object]]:
    if ContainerAdapter.accepts(value):
        yield place, value
    if not isinstance(value, deque):  # its items move along
        for key, item in children(value):
            if type(item) not in SCALARS:
                yield from _mutables(item, (*place, key))
