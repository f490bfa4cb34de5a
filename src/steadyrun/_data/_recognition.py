"""Knowing a map-style dataset again on a resume, by its split and a few of its samples."""

from __future__ import annotations

import copy
import traceback
import types
from contextlib import ExitStack

from steadyrun._data._attributes import has_state
from steadyrun._data._fetch import Fetcher
from steadyrun._data._generators import Generator, is_own_generator
from steadyrun._data._order import Order
from steadyrun._data._outline import ARRAYS, Outline, split_of
from steadyrun._data._parts import CONTAINERS, Loader, Parts, attributes_of, is_live
from steadyrun._data._source import Context, length_of
from steadyrun._data._summary import Summary, differing, is_other, summary
from steadyrun._nested import StateDict

_SAMPLES = 8  # each is read twice at most


class Recognition:
    def __init__(self, loader: Loader, parts: Parts, order: Order, context: Context) -> None:
        self._loader, self._holds = loader, context.holds
        self._readers = parts.readers(loader.dataset, without=[loader])
        indices = attributes_of(order.sampler).get("indices", order.sampler)
        self.outline = Outline(self._readers + [indices] * isinstance(indices, CONTAINERS + ARRAYS))
        self.split = split_of(parts)
        self._samples: list[Summary] = []
        self._unsteady: list[int] = []  # the fields that differed between two reads

        held = (v for part in self._readers for v in (part, *attributes_of(part).values()))
        self._is_tracked = any(isinstance(v, CONTAINERS + ARRAYS) and self._holds(v) for v in held)
        is_my_turn = order.is_private or context.team.is_leader
        can_read = is_my_turn and not self._is_tracked and not is_live(self._readers)
        length = length_of(loader.dataset) or 0
        count = min(length, _SAMPLES) * can_read
        self._indices: list[object] = [(length - 1) * i // max(count - 1, 1) for i in range(count)]
        if loader.batch_sampler is None and hasattr(order.sampler, "batch_size"):
            self._indices = [[index] for index in self._indices]  # the dataset takes whole batches

    def state(self) -> StateDict:
        known = {"split": self.split, "samples": self._samples, "unsteady": self._unsteady}
        return {**known, "outline": self.outline.state()}

    def learn(self, fetcher: Fetcher) -> None:
        twice = self._read(fetcher, 2 * self._indices)
        self._samples, again = twice[: len(twice) // 2], twice[len(twice) // 2 :]
        self._unsteady = sorted(set().union(*map(differing, self._samples, again)))

    def compare(self, fetcher: Fetcher, then: StateDict, after_users_code: bool) -> str | None:
        """How the data differs from `then`. What the script itself has changed is learned anew."""
        if self._is_tracked or self.outline.since(then["outline"], after_users_code).by_script:
            self.learn(fetcher)
            return None
        samples = self._samples = self._read(fetcher, self._indices)
        self._unsteady = then["unsteady"]
        if then["split"] != self.split:
            return "its split fell otherwise"
        if any(map(differing, then["samples"], samples)):
            again = self._read(fetcher, self._indices)
            if again and is_other(then["samples"], samples, again, unsteady=self._unsteady):
                return "it holds other samples"
        return None

    def _read(self, fetcher: Fetcher, indices: list[object]) -> list[Summary]:
        if not indices:
            return []
        with ExitStack() as undo:
            for part in self._readers:
                if has_state(part) and self._holds(part):
                    undo.callback(part.load_state_dict, copy.deepcopy(part.state_dict()))
            try:
                return fetcher.look_at(indices, summary, self._generators_in_reach())
            except Exception as error:  # its keys are not numbers, or it needs set_epoch first
                # Its frames hold the workers, and the collector would wait 5 s for each to end.
                traceback.clear_frames(error.__traceback__)
                return []

    def _generators_in_reach(self) -> list[Generator]:
        """Also those that its code names, such as a tracked one at the top of the script."""
        kinds = {kind for part in self._readers for kind in type(part).__mro__}
        own = (k for k in kinds if not k.__module__.startswith(("torch.", "builtins", "typing")))
        held = [value for kind in sorted(own, key=repr) for value in vars(kind).values()]
        held += [value for part in self._readers for value in attributes_of(part).values()]
        code = [v for v in held if type(v) is types.FunctionType]
        named = [one.__globals__.get(name) for one in code for name in one.__code__.co_names]
        roots = [*code, *named, *filter(is_own_generator, held)]
        return Parts(roots).generators(roots)
