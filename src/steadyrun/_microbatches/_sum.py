"""The sum of a step's gradients, always in the order of its micro-batches.

Each gradient is cut into one slice for each rank. After every round, an all-to-all brings a slice's
terms to its owner, which adds them one by one. So each element sees the same additions in the same
order, however many ranks there are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from steadyrun._microbatches._models import Models
from steadyrun._tensors import local_part
from steadyrun.errors import UsageError

_BUCKET_BYTES = 16 << 20  # large enough to hide the latency, and freed in small steps
_NOTHING = -0.0  # adding it changes no bit, where 0.0 would turn -0.0 into 0.0


@dataclass(frozen=True)
class _Slot:
    """A parameter's place in each rank's slice of a bucket."""

    parameter: torch.Tensor
    dim: int | None  # along which FSDP2 has sharded it
    start: int
    size: int


class _Bucket:
    def __init__(self, ranks: int, device: torch.device, dtype: torch.dtype) -> None:
        self._ranks, self._device, self._dtype = ranks, device, dtype
        self.slots: list[_Slot] = []
        self._size = 0
        self._total: torch.Tensor | None = None  # of this rank's slice
        self._in_flight: tuple[Any, torch.Tensor] | None = None

    @property
    def is_full(self) -> bool:
        return self._size * self._ranks * self._dtype.itemsize >= _BUCKET_BYTES

    def make_room(self, parameter: torch.Tensor, dim: int | None) -> None:
        rows = parameter.numel() if dim is None else parameter.shape[dim]
        size = math.ceil(rows / self._ranks) * (parameter.numel() // max(rows, 1))
        self.slots.append(_Slot(parameter, dim, self._size, size))
        self._size += size

    def send(self, take: Callable[[torch.Tensor], torch.Tensor | None], terms: int) -> None:
        """One round, in which the first `terms` ranks had a micro-batch."""
        self._add_what_has_come()
        mine = torch.empty(self._ranks, self._size, dtype=self._dtype, device=self._device)
        for slot in self.slots:
            slices = mine[:, slot.start : slot.start + slot.size]
            if (gradient := take(slot.parameter)) is None:
                slices.fill_(_NOTHING)
                continue
            values = gradient.movedim(slot.dim, 0) if slot.dim else gradient
            for part, source in _paired(slices, values.reshape(-1)):
                part.copy_(source)
        if self._ranks == 1:
            self._add(mine)
            return
        theirs = torch.empty_like(mine)
        work = dist.all_to_all_single(_bytes(theirs), _bytes(mine), async_op=True)
        self._in_flight = work, theirs[:terms]

    def _add_what_has_come(self) -> None:
        if self._in_flight is not None:
            (work, terms), self._in_flight = self._in_flight, None
            work.wait()
            self._add(terms)

    def _add(self, terms: torch.Tensor) -> None:
        for term in terms:
            if self._total is None:
                self._total = term.to(torch.promote_types(term.dtype, torch.float32), copy=True)
            else:
                self._total += term

    def gradients(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """On all ranks, after the last round: each parameter with its sum."""
        self._add_what_has_come()
        assert self._total is not None
        mine, self._total = self._total.to(self._dtype), None
        everyones = mine.unsqueeze(0)
        if self._ranks > 1 and self.slots[0].dim is None:
            everyones = mine.new_empty(self._ranks, self._size)
            dist.all_gather(list(_bytes(everyones)), _bytes(mine))
        for slot in self.slots:
            gradient = torch.empty_like(slot.parameter, requires_grad=False)
            local = local_part(gradient).movedim(slot.dim, 0) if slot.dim else local_part(gradient)
            is_direct = local.is_contiguous()
            values = local.view(-1) if is_direct else local.new_empty(local.numel())
            for part, target in _paired(everyones[:, slot.start : slot.start + slot.size], values):
                target.copy_(part)
            if not is_direct:
                local.copy_(values.view(local.shape))
            yield slot.parameter, gradient


def _paired(
    slices: torch.Tensor, flat: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Matching parts of a tensor and of its slices, whose last ones end in padding."""
    if not flat.numel():
        return
    full, rest = divmod(len(flat), size := slices.shape[1])
    yield slices[:full], flat[: full * size].view(full, size)
    if rest:
        yield slices[full, :rest], flat[full * size :]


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
        self._buckets: list[_Bucket] = []
        filling: dict[object, _Bucket] = {}
        for parameter in filter(torch.numel, self._numbers):
            record = models.sharded.get(parameter)
            device = parameter.device if record is None else record.device
            kind = device, parameter.dtype, record is None
            if kind not in filling or filling[kind].is_full:
                filling[kind] = _Bucket(ranks, device, parameter.dtype)
                self._buckets.append(filling[kind])
            filling[kind].make_room(
                parameter, None if record is None else record.fsdp_placement.dim
            )

    @torch.no_grad()
    def add_round(self, terms: int, *, counts: bool) -> None:
        """On all ranks. It takes the gradients away, and sends them while the next round runs."""

        def take(parameter: torch.Tensor) -> torch.Tensor | None:
            if (gradient := self._models.take_gradient(parameter)) is None or not counts:
                return None
            if gradient.is_sparse:
                raise UsageError("With microbatches=, gradients must be dense. Use sparse=False.")
            self.used.add(self._numbers[parameter])
            return gradient

        if any(self._models.take_gradient(parameter) is not None for parameter in self._frozen):
            raise UsageError(
                "A parameter was unfrozen inside the loop over sr.accumulate, too late for its "
                "gradient to be summed. Set requires_grad before that loop."
            )
        for bucket in self._buckets:
            bucket.send(take, terms)

    @torch.no_grad()
    def finish(self, used: Collection[int]) -> None:
        """On all ranks. What none has used keeps no gradient, so that the optimizer skips it."""
        for bucket in self._buckets:
            for parameter, gradient in bucket.gradients():
                if self._numbers[parameter] not in used:
                    continue
                if parameter in self._earlier:
                    self._earlier[parameter] += gradient
                else:
                    parameter.grad = gradient
        for parameter, gradient in self._earlier.items():
            parameter.grad = gradient
