"""What the two kinds of data, map-style and stream, have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from steadyrun._data._generators import Attached
from steadyrun.dist import Team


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


class Cursor(NamedTuple):
    """A place in an epoch, just after some batch."""

    offset: int = 0
    stream: Any = None  # the stream's own state, if it is tracked
    before: tuple[int, Any] | None = None  # those two a batch earlier; the state only if needed


# Batches, each with the cursor after it and whether it is the last.
Epoch = Iterator[tuple[Any, tuple[Cursor, bool]]]


class Source(Protocol):
    """One loader. `state` is called only between steps.

    Zipped loaders may share a generator, so a resume takes all of them through each stage before
    the next. Between epochs those are `load`, `rewind`, `catch_up` and `epoch`; within one, `load`,
    `rewind`, `epoch`, the replay and `catch_up`.
    """

    facts: dict[str, Any]  # settings that promise 5 compares
    layout: str  # an offset means the same only in the same layout
    may_be_uneven: bool  # ranks can have different numbers of batches
    generators: Attached
    replays: bool  # `epoch` starts from the first batch, wherever the cursor is

    @property
    def can_catch_up(self) -> bool:
        """Whether, after the replay, it has drawn all that it had at the checkpoint."""

    def rewind(self, epoch: int, cursor: Cursor, order_seed: int) -> None:
        """Redo what the earlier epochs left behind."""

    def epoch(self, epoch: int, cursor: Cursor, order_seed: int) -> Epoch:
        """The batches after `cursor`, unless it `replays`."""

    def catch_up(self) -> None:
        """Take the state at the checkpoint, which the loop's body may have had a part in."""

    def batches_after(self, offset: int) -> int | None: ...

    def close(self) -> None: ...

    def state(self) -> Any: ...

    def load(self, state: Any) -> None: ...


def length_of(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def has_state(part: object) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
