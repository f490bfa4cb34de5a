"""The sum of a step's gradients, always in the order of its micro-batches.

Each gradient is cut into one slice for each rank. After every round, an all-to-all brings a slice's
terms to its owner, which adds them one by one. So each element sees the same additions in the same
order, however many ranks there are.

The slices travel in buckets. Only so many are under way at once that they and the sums together
stay within the size of one gradient.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from steadyrun._microbatches._models import Models
from steadyrun._tensors import local_part
from steadyrun.errors import UsageError

# A bucket is a sixteenth of the gradient, within bounds that hide the latency.
_BUCKETS, _LEAST_BYTES, _MOST_BYTES = 16, 64 << 10, 16 << 20
_NOTHING = -0.0  # adding it changes no bit, where 0.0 would turn -0.0 into 0.0


class _Slot(NamedTuple):
    """A stretch of each of a parameter's slices, and its place in a bucket."""

    parameter: torch.Tensor
    dim: int | None  # along which FSDP2 has sharded it
    size: int  # of a whole slice
    stretch: slice
    place: slice

    @property
    def is_last(self) -> bool:
        return bool(self.stretch.stop == self.size)

    def in_order(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.movedim(self.dim, 0) if self.dim else tensor

    def paired(
        self, bucket: torch.Tensor, flat: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Matching parts of a bucket and of the parameter, whose last slices end in padding."""
        full, slices = len(flat) // self.size, bucket[:, self.place]
        yield slices[:full], flat[: full * self.size].view(full, self.size)[:, self.stretch]
        if len(rest := flat[full * self.size :][self.stretch]):
            yield slices[full, : len(rest)], rest


class _Bucket:
    """A row for each rank."""

    def __init__(self, ranks: int, device: torch.device, dtype: torch.dtype) -> None:
        self._ranks, self._device, self._dtype = ranks, device, dtype
        self._wide = torch.promote_types(dtype, torch.float32)
        self.slots: list[_Slot] = []
        self.size = 0
        self._total: torch.Tensor | None = None  # of this rank's row

    @property
    def bytes_of_sum(self) -> int:
        return self.size * self._wide.itemsize

    @property
    def bytes_under_way(self) -> int:
        return 2 * self._ranks * self.size * self._dtype.itemsize  # outgoing and incoming

    def send(self, take: Callable[[_Slot], torch.Tensor | None], terms: int) -> Callable[[], None]:
        """A round in which the first `terms` ranks had a micro-batch. Returns what ends it."""
        if self._total is None:
            self._total = torch.full(
                (1, self.size), _NOTHING, dtype=self._wide, device=self._device
            )
        total, is_alone = self._total, self._ranks == 1
        mine = total if is_alone else total.new_empty(self._ranks, self.size, dtype=self._dtype)
        for slot in self.slots:
            if (gradient := take(slot)) is not None:
                for part, source in slot.paired(mine, gradient):
                    (part.add_ if is_alone else part.copy_)(source)
            elif not is_alone:
                mine[:, slot.place] = _NOTHING
        if is_alone:
            return lambda: None
        theirs = torch.empty_like(mine)
        work: Any = dist.all_to_all_single(_bytes(theirs), _bytes(mine), async_op=True)

        def add_what_has_come() -> None:
            work.wait()
            for term in theirs[:terms]:
                total.add_(term)

        return add_what_has_come

    def sums(self) -> torch.Tensor:
        """On all ranks, after the last round. Of sharded parameters, only this rank's row."""
        assert self._total is not None
        mine, self._total = self._total.to(self._dtype), None
        if self._ranks == 1 or self.slots[0].dim is not None:
            return mine
        everyones = mine.new_empty(self._ranks, self.size)
        dist.all_gather(list(_bytes(everyones)), _bytes(mine[0]))
        return everyones


def _in_buckets(parameters: Collection[torch.Tensor], models: Models, ranks: int) -> list[_Bucket]:
    limit = min(max(_size_of(parameters) // _BUCKETS, _LEAST_BYTES), _MOST_BYTES)
    buckets: list[_Bucket] = []
    filling: dict[object, _Bucket] = {}
    for parameter in parameters:
        record = models.sharded.get(parameter)
        device = parameter.device if record is None else record.device
        dim = None if record is None else record.fsdp_placement.dim
        rows = parameter.numel() if dim is None else parameter.shape[dim]
        size = math.ceil(rows / ranks) * (parameter.numel() // max(rows, 1))
        kind, start = (device, parameter.dtype, dim is None), 0
        width = math.ceil(limit / ranks / parameter.dtype.itemsize)
        while start < size:
            if kind not in filling or filling[kind].size == width:
                filling[kind] = _Bucket(ranks, device, parameter.dtype)
                buckets.append(filling[kind])
            bucket = filling[kind]
            count = min(size - start, width - bucket.size)
            stretch, place = slice(start, start + count), slice(bucket.size, bucket.size + count)
            bucket.slots.append(_Slot(parameter, dim, size, stretch, place))
            start, bucket.size = stretch.stop, place.stop
    return buckets


def _size_of(parameters: Collection[torch.Tensor]) -> int:
    return sum(parameter.numel() * parameter.dtype.itemsize for parameter in parameters)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8)  # no backend has to know the dtype


class OrderedSum:
    def __init__(self, models: Models, ranks: int) -> None:
        self._models = models
        self._numbers = {p: n for n, p in enumerate(models.parameters) if p.requires_grad}
        self._frozen = [p for p in models.parameters if not p.requires_grad]
        self._earlier = {p: p.grad for p in models.parameters if p.grad is not None}
        for parameter in self._earlier:
            parameter.grad = None
        self.used: set[int] = set()  # the parameters that had a gradient on this rank
        self._buckets = _in_buckets(self._numbers, models, ranks)
        self._under_way: deque[tuple[Callable[[], None], int]] = deque()  # with their bytes
        sums = sum(bucket.bytes_of_sum for bucket in self._buckets)
        self._room = _size_of(self._numbers) * 7 // 8 - sums  # the rest is the backend's

    @torch.no_grad()
    def add_round(self, terms: int, *, counts: bool) -> None:
        """On all ranks. It takes the gradients away. The last travel while the next round runs."""
        taken: dict[torch.Tensor, torch.Tensor | None] = {}

        def take(slot: _Slot) -> torch.Tensor | None:
            if slot.parameter not in taken:
                gradient = self._models.take_gradient(slot.parameter)
                taken[slot.parameter] = self._flat(gradient, slot) if counts else None
            return taken.pop(slot.parameter) if slot.is_last else taken[slot.parameter]

        if any(self._models.take_gradient(parameter) is not None for parameter in self._frozen):
            raise UsageError(
                "A parameter was unfrozen inside the loop over sr.accumulate, too late for its "
                "gradient to be summed. Set requires_grad before that loop."
            )
        for bucket in self._buckets:
            self._wait_until_within(self._room - bucket.bytes_under_way)
            self._under_way.append((bucket.send(take, terms), bucket.bytes_under_way))
        self._wait_until_within(self._room)

    def _flat(self, gradient: torch.Tensor | None, slot: _Slot) -> torch.Tensor | None:
        if gradient is None:
            return None
        if gradient.is_sparse:
            raise UsageError("With microbatches=, gradients must be dense. Use sparse=False.")
        self.used.add(self._numbers[slot.parameter])
        # FSDP2 may have kept it in another dtype, and one rank must round as several do.
        return slot.in_order(gradient).reshape(-1).to(slot.parameter.dtype)

    def _wait_until_within(self, room: int) -> None:
        while self._under_way and sum(size for _, size in self._under_way) > room:
            self._under_way.popleft()[0]()

    @torch.no_grad()
    def finish(self, used: Collection[int]) -> None:
        """On all ranks. What none has used keeps no gradient, so that the optimizer skips it."""
        self._wait_until_within(0)
        for parameter, gradient in self._gradients():
            if self._numbers[parameter] not in used:
                continue
            if parameter in self._earlier:
                self._earlier[parameter] += gradient
            else:
                parameter.grad = gradient
        for parameter, gradient in self._earlier.items():
            parameter.grad = gradient

    def _gradients(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        begun: dict[torch.Tensor, tuple[torch.Tensor, torch.Tensor]] = {}
        for bucket in self._buckets:
            sums = bucket.sums()
            for slot in bucket.slots:
                if slot.parameter not in begun:
                    gradient = torch.empty_like(slot.parameter, requires_grad=False)
                    begun[slot.parameter] = gradient, slot.in_order(local_part(gradient)).flatten()
                gradient, flat = begun[slot.parameter]
                for part, target in slot.paired(sums, flat):
                    target.copy_(part)
                if slot.is_last:
                    del begun[slot.parameter]
                    if not (local := slot.in_order(local_part(gradient))).is_contiguous():
                        local.copy_(flat.view(local.shape))
                    yield slot.parameter, gradient
