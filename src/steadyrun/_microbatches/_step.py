"""One step's micro-batches on one rank. Number i runs on rank i mod the process count."""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import nn

from steadyrun import _torch_private, seeding
from steadyrun._microbatches._buffers import Buffers, Changes
from steadyrun._microbatches._models import Models, Trained
from steadyrun._microbatches._reductions import whole_reductions
from steadyrun._microbatches._refusals import Watch, refuse_models
from steadyrun._microbatches._sum import OrderedSum
from steadyrun.dist import Team
from steadyrun.errors import UsageError

T = TypeVar("T")

_under_way: list[MicroStep] = []


def under_way() -> MicroStep | None:
    """The step of a loop with `microbatches=` that this process is in."""
    return _under_way[0] if _under_way else None


class MicroStep:
    def __init__(
        self,
        trained: Trained,
        team: Team,
        device: torch.device,
        seed: int,
        count: int,
        fail: Callable[[BaseException], None],
        *,
        is_first: bool,
    ) -> None:
        """`count` is over all ranks. After `fail`, the run must save nothing more."""
        self._trained, self._team, self._device = trained, team, device
        self._seed, self._count, self._fail = seed, count, fail
        self._models = Models(trained.modules, trained.tensors)
        self._versions = _torch_private.versions(self._models.parameters)
        self._loops, self._is_first = 0, is_first
        self.is_inside = False  # the loop over `sr.accumulate`
        self.is_filler = False  # this rank only keeps the others company, and nothing counts
        self.when_summed: Callable[[], None] | None = None  # for whoever watches the gradients
        _under_way[:] = [self]
        self._undo = ExitStack()
        if self._models.fsdp:
            self._undo.enter_context(whole_reductions())

    def close(self) -> None:
        self._undo.close()
        if under_way() is self:
            _under_way.clear()

    def require_a_whole_step(self) -> None:
        if self.is_inside:
            raise _left_early()
        if not self._loops and _torch_private.versions(self._models.parameters) != self._versions:
            raise UsageError(
                "With microbatches=, only sr.accumulate sums the gradients, and this step trained "
                "without it. Write `for batch, scale in sr.accumulate(batches, model):`."
            )

    def accumulate(
        self, batches: list[T], passed: Sequence[nn.Module], weights: list[float] | None
    ) -> Iterator[tuple[T, float]]:
        team, models = self._team, self._models
        if self.is_inside:
            raise _left_early()
        if len(batches) != (due := len(range(team.rank, self._count, team.size))):
            raise UsageError(
                f"sr.accumulate got {len(batches)} batches, but this step has {due} for this rank. "
                "With microbatches=, pass it the list that run.steps yields."
            )
        if not set(passed) <= set(models.layers):
            models = Models([*self._trained.modules, *passed], self._trained.tensors)
            refuse_models(models, team)
        scales = [1 / self._count] * due
        if weights is not None:
            total = math.fsum(weight for each in team.exchange(weights) for weight in each)
            scales = [weight / total if weight else 0.0 for weight in weights]
        pairs = list(zip(batches, scales, strict=True))
        # Under FSDP2 every pass is a collective. And a script may count on at least one.
        rounds = math.ceil(self._count / team.size)
        passes = rounds if models.fsdp else max(due, 1)
        spare = self._leaders(batches) if self._count < team.size else None
        pairs += [(batches[0] if batches else spare, 0.0)] * (passes - due)  # type: ignore[list-item]
        self._loops += 1
        return self._rounds(pairs, models, rounds, seeding.derive(self._seed, self._loops))

    def _leaders(self, batches: list[T]) -> T:
        """Rank 0's first batch, on this rank's device if it was on that rank's."""

        def packed() -> tuple[bytes, str]:
            torch.save(batches[0], stream := io.BytesIO())
            return stream.getvalue(), str(self._device)

        data, device = self._team.on_leader(packed)
        places = {device: str(self._device)}
        batch: T = torch.load(io.BytesIO(data), map_location=places, weights_only=False)
        return batch

    def _rounds(
        self, pairs: list[Any], models: Models, rounds: int, seed: int
    ) -> Iterator[tuple[Any, float]]:
        team, changes = self._team, Changes()
        total, buffers = OrderedSum(models, team.size), Buffers(models.layers)
        self.is_inside = True
        try:
            with models.without_sync():
                for first in range(0, rounds * team.size, team.size):
                    number = first + team.rank
                    self.is_filler = number >= self._count
                    if pairs:
                        seeding.reseed(seeding.derive(seed, number), self._device)
                        is_first = self._is_first and not first
                        with Watch(models, self._trained, is_thorough=is_first).one_pass():
                            yield pairs.pop(0)
                        changes = buffers.changes() if number == 0 else changes
                        buffers.put_back()
                    total.add_round(min(self._count - first, team.size), counts=not self.is_filler)
            used, kept = zip(*team.exchange((total.used, changes)), strict=True)
            total.finish(set().union(*used))
            buffers.apply(kept[0])
            if self.when_summed is not None:
                self.when_summed()
        except Exception as error:
            self._fail(error)
            raise
        finally:
            self.is_filler = False
        self.is_inside = False
        seeding.reseed(seeding.derive(seed, "after"), self._device)


def _left_early() -> UsageError:
    return UsageError(
        "The loop over sr.accumulate was left early. With microbatches=, it must run to its end on "
        "every rank, which is when the gradients are summed. To skip a batch, use `continue`."
    )
