"""What samplers change in themselves as they draw, such as a list that they shuffle in place.

Drawing the earlier epochs again rebuilds that only from the values that the script began with. If
the user tracks them, those are gone by the time of the resume, so the checkpoint has to hold them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from steadyrun._data._copies import Copy

_MOMENTS = ("first", "epoch_start", "now")
_Key = tuple[int, str]


class Remembered:
    def __init__(self, owners: Sequence[object], others: Sequence[object]) -> None:
        self._owners = {
            index: vars(owner)
            for index, owner in enumerate(owners)
            if hasattr(owner, "__dict__") and not type(owner).__module__.startswith("torch.")
        }
        self._others = set(map(id, others))
        self._watched: dict[_Key, tuple[Any, Copy]] = {}
        self._moved: dict[_Key, dict[str, Any]] = {}  # a copy for each moment, and "in_place"
        self._loaded: dict[_Key, dict[str, Any]] = {}

    def watch(self) -> None:
        """An epoch begins."""
        self._watched = {
            (index, name): (value, Copy(value))
            for index, attributes in self._owners.items()
            for name, value in attributes.items()
            if id(value) not in self._others and (index, name) not in self._moved
        }
        for key, entry in self._moved.items():
            entry["epoch_start"] = self._current(key, entry)

    def note_changes(self, *, go_on: bool = False) -> None:
        """Only what changes is kept. The rest are settings, which may be new on a resume."""
        for key, (value, copy) in self._watched.items():
            if key not in self._moved and not copy.matches(live := self._live(key)):
                self._moved[key] = {**dict.fromkeys(_MOMENTS, copy), "in_place": live is value}
        if not go_on:
            self._watched = {}

    def state(self) -> dict[_Key, Any]:
        state = {}
        for key, entry in self._moved.items():
            entry["now"] = self._current(key, entry)
            packed = {moment: entry[moment].packed for moment in _MOMENTS}
            if all(value is not None for value in packed.values()):
                state[key] = {**packed, "in_place": entry["in_place"]}
        return state

    def load(self, state: dict[_Key, Any]) -> None:
        for key, stored in state.items():
            entry = {**stored, **{moment: Copy.unpack(stored[moment]) for moment in _MOMENTS}}
            # It is as it was built, or as tracking restored it. Otherwise the script has changed.
            if key[0] in self._owners and any(
                entry[moment].matches(self._live(key)) for moment in ("first", "now")
            ):
                self._loaded[key], self._moved[key] = entry, dict(entry)

    def set(self, moment: str) -> None:
        for key, entry in self._loaded.items():
            if not entry[moment].matches(live := self._live(key)):
                self._owners[key[0]][key[1]] = entry[moment].into(
                    live if entry["in_place"] else None
                )

    def _live(self, key: _Key) -> Any:
        return self._owners[key[0]].get(key[1])

    def _current(self, key: _Key, entry: dict[str, Any]) -> Any:
        """The last copy while it holds, so that a long list is packed once an epoch at most."""
        return entry["now"] if entry["now"].matches(self._live(key)) else Copy(self._live(key))
