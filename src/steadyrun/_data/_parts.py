"""The loaders, samplers, datasets and generators within a loader, found without running it."""

from __future__ import annotations

import gc
import io
import multiprocessing.queues
import queue
import socket
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from steadyrun._data import _libraries
from steadyrun._data._generators import GENERATORS, Generator, is_own_generator

Loader = DataLoader[Any]
SetEpoch = Callable[[int], object]
CONTAINERS = (list, tuple, deque, dict)
_NAMES = ("dataset", "sampler", "batch_sampler", "collate_fn", "loader")
_DEPTH = 8  # of objects and containers around one part
_VALUES = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor, set, frozenset)
_CODE = (type, types.ModuleType, types.CodeType, types.FrameType, types.BuiltinFunctionType)


class Parts:
    """Each part once. A checkpoint refers to parts by their order."""

    def __init__(self, loader: object) -> None:
        self._loader = loader
        self._held: dict[tuple[int, bool], list[object]] = {}

    def within(self, root: object = None, without: Sequence[object] = ()) -> list[Any]:
        """Also those behind helpers, such as the generator of a transform."""
        root = self._loader if root is None else root
        found = self._readers(root, without)
        return list((found | _walk(root, lambda p: self._leading(p, False), without)).values())

    def readers(self, root: object = None, without: Sequence[object] = ()) -> list[Any]:
        """Those that take part in reading: a helper may also know of the validation data."""
        root = self._loader if root is None else root
        found = list(self._readers(root, without).values())
        is_wrapper = root is self._loader and not any(_is(p, DataLoader, Dataset) for p in found)
        return self.within(root, without) if is_wrapper else found

    def loaders(self) -> list[Loader]:
        return [part for part in self.readers() if issubclass(type(part), DataLoader)]

    def named(self) -> list[Any]:
        """Those that go by torch's usual attribute names, whatever their type."""
        return list(_walk(self._loader, _named, ()).values())

    def around(self, loader: Loader, sampler: object) -> list[Any]:
        """The parts that a sampler may refer to, but that are not its own."""
        own = _walk(sampler, _named, list(_walk(loader.dataset, _named, ()).values()))
        return self.within(loader.dataset, without=[loader, *own.values()])

    def generators(self, *roots: object) -> list[Generator]:
        found = {id(part): part for root in roots for part in self.within(root)}
        return list(filter(is_own_generator, found.values()))

    def epoch_setters(self, root: object = None, without: Sequence[object] = ()) -> list[SetEpoch]:
        # Inner ones first, so that a wrapper that passes on an epoch of its own has the last word.
        named = _walk(self._loader if root is None else root, _named, without)
        inner = [part for part in reversed(self.readers(root, without)) if id(part) not in named]
        setters = (getattr(part, "set_epoch", None) for part in (*inner, *named.values()))
        return [setter for setter in setters if callable(setter)]

    def _readers(self, root: object, without: Sequence[object]) -> dict[int, object]:
        return _walk(root, _named, without) | _walk(root, lambda p: self._leading(p, True), without)

    def _leading(self, part: object, iterables: bool) -> list[object]:
        """What it holds that is, or leads to, a part: by way of anything, or of `iterables`."""
        key = id(part), iterables
        if key not in self._held:
            values = self._leading(part, False) if iterables else held_by(part)
            if iterables:
                values = values[len(_named(part)) :]
            elif not _lead_to_a_part(values, iterables):
                values = []
            self._held[key] = _named(part) + [v for v in values if _lead_to_a_part([v], iterables)]
        return self._held[key]


def held_by(owner: Any) -> list[object]:
    """A container's items, a function's closure, or an object's attributes and slots."""
    kind: type = type(owner)  # isinstance would ask a proxy for its __class__
    if not _can_hold(kind):
        return []
    if kind is types.FunctionType:
        return gc.get_referents(*(owner.__closure__ or ()))
    if kind is types.MethodType:
        return [owner.__self__]
    if issubclass(kind, dict):
        return list(dict.values(owner))
    if kind in CONTAINERS:
        return list(owner)
    attributes = attributes_of(owner)
    others = (value for value in gc.get_referents(owner) if value is not attributes)
    return list({id(value): value for value in (*attributes.values(), *others)}.values())


def attributes_of(owner: object) -> dict[str, object]:
    with suppress(AttributeError):
        attributes = object.__getattribute__(owner, "__dict__")  # past any __getattr__
        return attributes if type(attributes) is dict else {}
    return {}


def is_live(parts: Iterable[object]) -> bool:
    """Whether one holds something that reading would use up."""
    sources = (
        Iterator,
        queue.Queue,
        queue.SimpleQueue,
        multiprocessing.queues.Queue,
        socket.socket,
    )
    return any(
        isinstance(value, sources)
        and not (isinstance(value, io.IOBase) and (value.closed or value.seekable()))
        for part in parts
        if not isinstance(part, DataLoader)
        for value in attributes_of(part).values()
    )


def _walk(
    root: object, within: Callable[[Any], list[object]], without: Sequence[object]
) -> dict[int, object]:
    found: dict[int, object] = {}
    pending, skipped = [root], set(map(id, without))
    while pending:
        part = pending.pop()
        if part is not None and id(part) not in found and id(part) not in skipped:
            found[id(part)] = part
            pending += within(part)
    return found


def _named(part: object) -> list[object]:
    attributes = attributes_of(part)
    datasets = attributes.get("datasets")
    return [
        *map(attributes.get, _NAMES),
        *(datasets if isinstance(datasets, (list, tuple)) else ()),
    ]


def _lead_to_a_part(level: list[object], iterables: bool) -> bool:
    """A whole level at a time, so that a list of a million samples takes no loop in Python."""
    targets = (DataLoader, Sampler, Dataset, *GENERATORS, *_libraries.stage_types())
    for _ in range(_DEPTH):
        kinds = set(map(type, level))
        if any(issubclass(kind, targets) for kind in kinds):
            return True
        wanted = {k for k in kinds if _can_hold(k) and (not iterables or issubclass(k, Iterable))}
        if not wanted:
            break
        if wanted != kinds:
            level = list(compress(level, map(wanted.__contains__, map(type, level))))
        if wanted != {tuple}:  # the others may lead in circles
            level = list(dict(zip(map(id, level), level, strict=True)).values())
        closures = []
        if types.FunctionType in kinds:  # which also refer to all their module's globals
            closures = [v for f in level if type(f) is types.FunctionType for v in held_by(f)]
            level = [value for value in level if type(value) is not types.FunctionType]
        level = gc.get_referents(*level) + closures
    return False


@lru_cache(maxsize=1024)
def _can_hold(kind: type) -> bool:
    is_foreign = str(kind.__module__).partition(".")[0] in ("logging", "threading")
    is_run = str(kind.__module__).startswith(("steadyrun._", "steadyrun.run"))
    is_running = issubclass(kind, Iterator) and not issubclass(kind, (Dataset, Sampler))
    return not (
        is_foreign or is_run or is_running or issubclass(kind, _VALUES + _CODE + GENERATORS)
    )


def _is(part: object, *kinds: type) -> bool:
    return issubclass(type(part), kinds)
