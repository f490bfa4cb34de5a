"""The state of a loader: whatever its parts hold that changes as it is read.

That may be a generator, a count of passes, a list that is shuffled in place, weights that the
loop lowers, or a sampler's `state_dict`. Each is copied at three moments: before the first epoch,
at this epoch's start, and now. What never changed is a setting, and may be new on a resume.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from steadyrun._data._copies import Copy, is_small
from steadyrun._data._generators import Generator, get_state, is_own_generator, set_state
from steadyrun._data._parts import attributes_of
from steadyrun._nested import StateDict

Moment = Literal["first", "start", "now"]
Copies = dict[str, Copy]
_MOMENTS: tuple[Moment, ...] = ("first", "start", "now")
_STREAM = "stream"  # begins the keys of a stream's attributes
# What is kept of a stream. A flag or a None tells of something opened, which does not come back.
_STREAM_VALUES = (int, float, str, list, tuple, dict, deque, np.ndarray, torch.Tensor)


def has_state(part: object) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")


class _Slot(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    owner: object = None
    is_state: bool = False  # of a generator, or a state_dict: there is no setting in it


class Attributes:
    def __init__(
        self,
        parts: Sequence[object],
        samplers: Sequence[object],
        streams: Sequence[object] = (),
        others: Iterable[object] = (),
    ) -> None:
        """All `parts` may hold generators. `others` are held by samplers, but are not theirs."""
        self._parts, self._samplers, self._streams = parts, samplers, streams
        self._others = set(map(id, others))
        self._at: dict[Moment, Copies] = {moment: {} for moment in _MOMENTS}
        self._loaded: dict[Moment, Copies] = {moment: {} for moment in _MOMENTS}
        self._built: dict[str, object] = {}  # the objects themselves, to tell a change in place
        self._in_place: dict[str, bool] = {}
        self._by_script: set[str] = set()  # set anew by the code before an epoch
        self._ignored: set[str] = set()
        self._has_ended = False

    def follow(self, earlier: Attributes) -> None:
        """Know what `earlier` knew of the parts that both have, as behind each epoch's wrapper."""
        mine, theirs = self._slots(), earlier._slots()
        shared = {key for key in mine.keys() & theirs if mine[key].owner is theirs[key].owner}
        for moment, copies in earlier._at.items():
            self._at[moment] = {key: copies[key] for key in copies if key in shared}
        self._in_place = {key: flag for key, flag in earlier._in_place.items() if key in shared}
        self._by_script = earlier._by_script & shared

    def begin_epoch(self) -> None:
        self._by_script |= self._moved()
        self._start_here()

    def resume_epoch(self) -> None:
        self.go_to("start")
        self._moved()
        self._start_here()

    def end_epoch(self) -> None:
        """What reading moves is the loader's own, unless the script puts it back for each epoch."""
        self._moved()
        first, start, now = self._at.values()
        for key in self._by_script & start.keys() & now.keys():
            if now[key] is not start[key] and not start[key].equals(first[key]):
                self._by_script.remove(key)
        self._has_ended = True

    def state(self) -> StateDict:
        moved = self._moved()
        if self._has_ended:  # so the code after the epoch has moved these, and that runs only once
            self._by_script -= moved
        now, slots, state = self._at["now"], self._slots(), {}
        for key in now:
            start = self._at["start"].get(key, now[key])
            copies = [self._at["first"].get(key, start), start, now[key]]
            if slots[key].is_state or len(set(copies)) > 1:
                # A moment is left out where it equals the one before.
                steps = zip(_MOMENTS, copies, [None, *copies], strict=False)
                packed = {moment: copy.packed for moment, copy, last in steps if copy is not last}
                if all(value is not None for value in packed.values()):
                    flags = {"in_place": self._in_place.get(key, True)}
                    state[key] = packed | flags | {"by_script": key in self._by_script}
        return state

    def load(self, state: StateDict, after_users_code: bool, tracked: object = None) -> bool:
        """A value comes back if it is as it was built, or as tracking restored it.

        Otherwise the script has changed it. `after_users_code` says that the code before the next
        epoch has run, which the checkpoint has not seen. A `tracked` stream decides by itself what
        its state is. The result says whether the script has changed any.
        """
        slots, is_changed = self._slots(), False
        for key, stored in state.items():
            if after_users_code and stored["by_script"]:
                self._by_script.add(key)
                continue
            copies = [Copy.unpack(stored["first"])]
            for moment in _MOMENTS[1:]:
                copies.append(Copy.unpack(stored[moment]) if moment in stored else copies[-1])
            slot = slots.get(key)  # a sampler may make it only as it first draws
            is_tracked = slot is not None and tracked is not None and slot.owner is tracked
            known = copies[2:] if is_tracked else copies[:: 2 if after_users_code else 1]
            is_sure = slot is not None and slot.is_state and not after_users_code
            if slot is None or is_sure or any(copy.matches(slot.get()) for copy in known):
                for moment, copy in zip(_MOMENTS, copies, strict=True):
                    self._loaded[moment][key] = self._at[moment][key] = copy
                self._in_place[key] = stored["in_place"]
                self._by_script |= {key} if stored["by_script"] else set()
            else:
                is_changed |= not is_tracked
        return is_changed

    def go_to(self, moment: Moment) -> None:
        """One of the checkpoint's moments."""
        self.restore(self._loaded[moment])

    def start_over(self) -> None:
        self.restore(self._at["start"])

    def rewind(self) -> bool:
        """To before the first epoch. False if a sampler holds an iterator, which cannot go back."""
        self.restore(self._at["first"])
        return not any(isinstance(slot.get(), Iterator) for slot in self._slots().values())

    def snapshot(self, only: Callable[[Any], bool] | None = None) -> Copies:
        """The live values. An unchanged one is not copied again, nor packed again."""
        copies, last = {}, self._at["now"]
        for key, slot in self._slots().items():
            value = slot.get()
            if only is not None and (slot.is_state or not only(value)):
                continue
            if key in last and last[key].matches(value):
                copies[key] = last[key]
            elif slot.is_state or not key.startswith(_STREAM) or is_small(value):
                copies[key] = Copy(value, is_state=slot.is_state)
                if key in last and not slot.is_state:
                    self._in_place.setdefault(key, self._built.get(key) is value)
            else:
                self._ignored.add(key)
            self._built.setdefault(key, value)
        return copies

    def of_streams(self) -> list[tuple[str, dict[str, Any], str]]:
        """The key of each of the streams' values, and the `vars` and the name that hold it."""
        slots = ((key, slot) for key, slot in self._slots().items() if key.startswith(_STREAM))
        return [(key, attributes_of(slot.owner), key.partition(".")[2]) for key, slot in slots]

    def restore(self, copies: Copies) -> None:
        slots = self._slots()
        for key, copy in copies.items():
            if (slot := slots.get(key)) is not None and not copy.matches(live := slot.get()):
                in_place = not slot.is_state and self._in_place.get(key, True)
                slot.set(copy.into(live if in_place else None))

    def _moved(self) -> set[str]:
        """Look at the values, and say which have changed since the last look."""
        before, self._at["now"] = self._at["now"], self.snapshot()
        return {key for key, copy in before.items() if self._at["now"].get(key) is not copy}

    def _start_here(self) -> None:
        self._at["start"], self._has_ended = self._at["now"], False
        self._at["first"] = self._at["now"] | self._at["first"]

    def _slots(self) -> dict[str, _Slot]:
        slots = dict(self._generators())
        if self._samplers and self._samplers[0] is self._parts[0] and has_state(self._parts[0]):
            own: Any = self._parts[0]
            slots["0.state_dict()"] = _Slot(own.state_dict, own.load_state_dict, own, True)
        for prefix, owners in (("", self._samplers), (_STREAM, self._streams)):
            for index, owner in enumerate(owners):
                for name, value in (attributes := attributes_of(owner)).items():
                    key = f"{prefix}{index}.{name}"
                    if prefix and type(value) not in _STREAM_VALUES:
                        self._ignored.add(key)
                    if key in self._ignored or id(value) in self._others or is_own_generator(value):
                        continue
                    put = partial(attributes.__setitem__, name)
                    slots[key] = _Slot(partial(attributes.get, name), put, owner)
        return slots

    def _generators(self) -> Iterator[tuple[str, _Slot]]:
        """By the attribute that holds them, since a part may make a new one for each epoch."""
        held = set()
        for index, part in enumerate(self._parts):
            for name, value in attributes_of(part).items():
                if is_own_generator(value):
                    held.add(id(value))
                    yield f"{index}.{name}.{type(value).__module__}", _generator(value)
        for index, part in enumerate(self._parts):
            if is_own_generator(part) and id(part) not in held:  # in a list, slot or closure
                yield f"{index}..{type(part).__module__}", _generator(part)


def _generator(generator: Generator) -> _Slot:
    return _Slot(partial(get_state, generator), partial(set_state, generator), generator, True)
