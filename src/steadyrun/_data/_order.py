"""Which indices this rank reads in each round of an epoch."""

from __future__ import annotations

import array
import copy
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, count, cycle, islice
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler

from steadyrun import schedule, seeding
from steadyrun._data._parts import Loader
from steadyrun._data._source import length_of
from steadyrun._tensors import fingerprint

Items = list[Any]  # what a sampler gives: indices or keys, or whole batches of them
T = TypeVar("T")

# An epoch's order is drawn at once, so that nothing depends on how far the workers read ahead.
# Longer or endless ones are drawn in chunks.
_WHOLE = 2**25
_CHUNK = 4096


def with_last(items: Iterable[T]) -> Iterator[tuple[T, bool]]:
    """Each item, and whether it is the last."""
    held: list[T] = []
    for item in items:
        if held:
            yield held.pop(), False
        held.append(item)
    if held:
        yield held.pop(), True


def in_bursts(items: Iterator[T]) -> Iterator[T]:
    """Work some items ahead. After a training step has emptied the caches, the first is dear."""
    return chain.from_iterable(iter(lambda: list(islice(items, 32)), []))


def reordered(old: Items, new: Items, offset: int, seed: int) -> Items:
    """`old`, with the items after `offset` in the order that they have in `new`."""
    if fingerprint_of(old) == fingerprint_of(new):  # the seed has no say in this sampler's order
        return old
    rest = {repr(item): item for item in old[offset:]}
    left, taken = Counter(map(repr, old[offset:])), []
    for key in map(repr, new):
        if left[key]:
            left[key] -= 1
            taken.append(rest[key])
    others = [rest[key] for key in left.elements()]  # drawn with replacement, or batched otherwise
    random.Random(seed).shuffle(others)
    return old[:offset] + taken + others


def fingerprint_of(items: Any) -> str:
    """Of indices, which may be millions."""
    try:
        return fingerprint(np.frombuffer(array.array("q", items), np.int64))
    except (TypeError, OverflowError):
        pass
    if all(type(item) is list for item in items):
        return fingerprint_of(list(map(len, items))) + fingerprint_of(list(chain(*items)))
    return fingerprint(list(items))


class Order:
    """A loader's sampler as one sequence of items for all ranks, cut into rounds.

    An item is a sample's index where the batching is torch's own, so that a position still means
    the same with another batch size or process count. Otherwise it is a whole batch.
    """

    def __init__(self, loader: Loader, rank: int, ranks: int, sharded: bool) -> None:
        batcher = loader.batch_sampler
        self.sampler: Any = loader.sampler if batcher is None else batcher
        self.batch_size: int | None = None
        self._drop_last = bool(getattr(batcher, "drop_last", False))
        if type(batcher) is BatchSampler:
            self.sampler, self.batch_size = batcher.sampler, batcher.batch_size

        # torch's DistributedSampler is taken apart, to find the order that its ranks share.
        self._interleaved = type(self.sampler) is DistributedSampler
        inner = (self.sampler, getattr(self.sampler, "sampler", None))
        by_user = sharded or any(isinstance(part, DistributedSampler) for part in inner)
        self.is_shared_out, self.is_dealt = by_user, ranks > 1 and not by_user
        self.is_private = by_user and not self._interleaved  # each rank has its own sequence
        if self._interleaved:
            self._rank, self._ranks = self.sampler.rank, self.sampler.num_replicas
        else:
            self._rank, self._ranks = (rank, ranks) if self.is_dealt else (0, 1)

    @property
    def is_drawn_whole(self) -> bool:
        length = length_of(self.sampler)
        return length is not None and length <= _WHOLE

    def rounds_after(self, offset: int) -> int | None:
        if (length := length_of(self.sampler)) is None:
            return None
        left = max(length * (self._ranks if self._interleaved else 1) - offset, 0)
        size = self.batch_size or 1
        return schedule.calculate_steps(1, left, self._ranks, size, drop_last=self._drop_last)

    def draw(self, seed: int) -> tuple[Items, Iterator[object]]:
        """The items drawn at once, and any later ones.

        Samplers that use the global generators find them set by `seed`.
        """
        sampler = self.sampler
        if self._interleaved:
            sampler = copy.copy(sampler)
            sampler.rank, sampler.num_replicas = 0, 1
            sampler.num_samples = sampler.total_size = len(sampler.dataset)
        chunks = self._chunks(sampler, seed)
        return next(chunks), chain.from_iterable(chunks)

    def _chunks(self, sampler: Any, seed: int) -> Iterator[Items]:
        # One more than it claims, so that a generator runs to its end, and an endless one stops.
        size = max(len(sampler) + 1, _CHUNK) if self.is_drawn_whole else _CHUNK
        items: Iterator[Any] | None = None
        for index in count():
            seeding.reseed(seeding.derive(seed, index))
            if items is None:
                items = iter(sampler)
                if self.batch_size is None:  # a batch sampler may refill one list
                    items = (list(item) if type(item) is list else item for item in items)
            chunk = list(islice(items, size))
            yield chunk
            if len(chunk) < size:
                return

    def rounds(self, items: Iterator[object], offset: int) -> Iterator[tuple[object, int]]:
        """This rank's batch in each round after `offset` items, and the offset after it."""
        head = list(islice(items, self._ranks))
        rest = islice(chain(head, items), offset, None)
        full = self._ranks * (self.batch_size or 1)
        while dealt := list(islice(rest, full)):
            offset += len(dealt)
            if len(dealt) < full:
                dealt = self._evened(dealt, head)
                if not dealt or (self._drop_last and len(dealt) < full):
                    return
            share = len(dealt) // self._ranks
            if self._interleaved:
                mine = dealt[self._rank :: self._ranks]
            else:
                mine = dealt[self._rank * share : (self._rank + 1) * share]
            yield (mine if self.batch_size else mine[0]), offset

    def _evened(self, dealt: Items, head: Items) -> Items:
        """The last round, cut or padded from the epoch's start until all shares are equal."""
        if self.sampler.drop_last if self._interleaved else self._drop_last:
            return dealt[: len(dealt) - len(dealt) % self._ranks]
        return dealt + list(islice(cycle(head), -len(dealt) % self._ranks))
