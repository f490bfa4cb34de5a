"""What the two kinds of data, map-style and stream, have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from steadyrun._data._attributes import Attributes
from steadyrun._nested import StateDict
from steadyrun.dist import Layout, Team


@dataclass(frozen=True)
class Context:
    seed: int
    team: Team
    device: torch.device
    sharded: bool
    holds: Callable[[object], bool]  # whether an object is tracked
    # Told (what, done, total) during a replay. It shows progress, and may raise to stop the run.
    replaying: Callable[[str, int, int], None]
    # Inside `run.epochs`. A resume between two epochs then finds the loader as the code before the
    # inner loop has left it, which may have reseeded its generator or changed its transform.
    nested: bool = False
    layout: Layout = field(default_factory=Layout)
    microbatches: int | None = None  # in a step, over all ranks

    @property
    def ranks(self) -> str:
        """As far as they decide what a position in a rank's own data means."""
        if self.microbatches is not None:
            return "any number of"
        shares = self.layout.count
        return f"{self.team.size}" + f" ({shares} shares)" * (shares < self.team.size)


@dataclass
class Position:
    """Where a feed stands, and the seeds that decide the order there. Its sources only read it."""

    epoch: int
    first_epoch: int  # the first that these loaders were read in
    order_seed: int
    # Each new seed that a resume within this epoch brought, and the loaders' offsets then.
    new_seeds: list[tuple[int, list[int]]] = field(default_factory=list)


# Batches, each with the offset after it and whether it is the last.
Epoch = Iterator[tuple[Any, tuple[int, bool]]]


class Drawn(NamedTuple):
    """Where one batch came from."""

    loader: Any
    offset: int  # after it; for a stream, its number in the epoch
    indices: Any = None  # as the sampler gave them
    reread: Callable[[], Any] | None = None  # its samples before collating; None for a stream


class Source(Protocol):
    """One loader. `state` is called only between steps.

    Zipped loaders may share a generator, so a resume takes all of them through each stage before
    the next. Between epochs those are `load` and `catch_up`; within one, `load`, `epoch`, the
    replay and `catch_up`.
    """

    facts: StateDict  # settings that promise 5 compares
    layout: str  # an offset means the same only in the same layout
    may_be_uneven: bool  # ranks can have different numbers of batches
    may_be_identical: bool  # ranks can have the same batches
    attributes: Attributes
    can_catch_up: bool  # after the replay, it has drawn all that it had at the checkpoint

    def epoch(self, offset: int) -> Epoch:
        """The batches after `offset`; or from the first on, for a stream that `replays`."""

    def catch_up(self) -> None:
        """Take the state at the checkpoint, which the loop's body may have had a part in."""

    def end_epoch(self) -> None:
        """Drop what was read ahead."""

    def note_samples(self) -> None:
        """Remember what `drawn` needs, from the next call of `epoch` on."""

    def drawn(self, offset: int, count: int) -> list[Drawn]:
        """The last `count` batches up to `offset`. They and the earlier ones are forgotten."""

    def batches_after(self, offset: int) -> int | None: ...

    def has_newly_moved(self, state: StateDict) -> bool:
        """After `load`: whether the dataset differs in what was untouched when it was saved."""

    def close(self) -> None: ...

    def state(self, offset: int) -> StateDict: ...

    def load(self, state: StateDict, offset: int) -> str | None:
        """If the data is not that of the stored run, say how it shows."""


def length_of(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError, OverflowError):
        return None
