"""What ranks that read their own batches must agree on."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from steadyrun import console
from steadyrun._data._source import Context, Epoch
from steadyrun._data._summary import summary
from steadyrun.dist import Layout, Team
from steadyrun.errors import UsageError

# Some data, each loader's offset after it, and whether it ends the epoch.
Batch = tuple[Any, list[int], bool]

_COMPARED = 8  # batches
_SHARE_BY_MESH = (
    "Give all ranks the same plain DataLoader. A stream or a DistributedSampler must take its "
    "share by the data-parallel dimension, as with mesh['dp'].get_local_rank()."
)
_BEGUN_BY_RANK = (
    "The run was begun by a steadyrun that gave every rank its own, so its results are wrong. Use "
    "a new folder, or go on from them with allow_change=['run.data_mesh']."
)


def refusing_unlike(batches: Epoch, context: Context) -> Epoch:
    """Ranks that compute one model together must begin with the same batch."""
    team, layout, ahead = context.team, context.layout, list(islice(batches, 1))
    marks = team.exchange(repr(summary(ahead[0][0])) if ahead else "")
    for first, *others in layout.groups:
        if unlike := [rank for rank in others if marks[rank] != marks[first]]:
            if context.microbatches is not None:
                raise UsageError(
                    f"The stream gives ranks {first} and {unlike[0]} different batches. With "
                    "microbatches=, the run shares them out: let every rank read the whole stream."
                )
            raise UsageError(
                f"Ranks {first} and {unlike[0]} compute one model together, but get different "
                f"batches. {_BEGUN_BY_RANK if layout.by_rank else _SHARE_BY_MESH}"
            )
    while ahead:
        yield ahead.pop()
    yield from batches


def refusing_identical(batches: Iterator[Batch], team: Team, layout: Layout) -> Iterator[Batch]:
    """Refuse data that varies, but is the same on two ranks. Constant data is a stand-in.

    It reads further ahead only while two ranks have had the same batches.
    """
    ahead: deque[Batch] = deque()
    seen: list[tuple[str, ...]] = [()] * len(layout.groups)
    while len(ahead) < _COMPARED:
        ahead.extend(new := list(islice(batches, 1)))
        marks = layout.one_of_each(team.exchange(repr(summary(new.pop()[0])) if new else ""))
        if not all(marks):
            break
        seen = [(*earlier, mark) for earlier, mark in zip(seen, marks, strict=True)]
        if len(set(seen)) == len(seen):
            break
    for marks_of_one, ranks in Counter(seen).items():
        if ranks > 1 and len(set(marks_of_one)) > 1:
            each = zip(layout.groups, seen, strict=True)
            first, second = [group[0] for group, one in each if one == marks_of_one][:2]
            raise UsageError(
                f"Ranks {first} and {second} get identical batches, so they would do the same work "
                "twice. A stream must take its share by sr.dist.get_rank(), or seed its generator "
                "with it. Where all ranks have the whole dataset, leave out sharded=True. If they "
                "compute one model together, say so with Run(..., data_mesh=...)."
            )
    while ahead:
        yield ahead.popleft()
    yield from batches


def ending_together(batches: Iterator[Batch], team: Team) -> Iterator[Batch]:
    """End the epoch on all ranks when one runs out.

    Each vote is cast a batch early and read a batch later, so that nobody waits for it.
    """
    ahead: deque[tuple[Batch | None, Callable[[], list[float]]]] = deque()

    def read_ahead() -> None:
        batch = next(batches, None)
        ahead.append((batch, team.start_sum([batch is None, batch is None or batch[2]])))

    read_ahead()
    while True:
        batch, vote = ahead.popleft()
        missing, ending = vote()
        if missing or batch is None:
            return
        if not ending:
            read_ahead()
        elif ending < team.size:
            console.get_logger("steadyrun").warning(
                "The data ran out on %d of %d ranks, which ends the epoch on all.",
                ending,
                team.size,
            )
        yield batch[0], batch[1], bool(ending)
        if ending:
            return
