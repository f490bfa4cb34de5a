"""The steps of a run, from its loaders, with a position that a checkpoint can hold."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from steadyrun import console
from steadyrun._changes import Change, is_allowed
from steadyrun._data._mapped import Mapped
from steadyrun._data._parts import parts
from steadyrun._data._source import Context, Cursor, Epoch, Source
from steadyrun._data._stream import Stream, iterates_as_torch_does
from steadyrun.dist import Team
from steadyrun.errors import ChangeError


@dataclass(slots=True)
class Step:
    payload: Any
    epoch: int
    epoch_start: bool
    epoch_end: bool
    cursors: Sequence[Cursor] = ()  # the position after it


# Some data, each loader's cursor after it, and whether it ends the epoch.
_Batch = tuple[Any, list[Cursor], bool]


class Feed:
    """The position counts what was handed to the loop, never what was prefetched."""

    def __init__(
        self, loaders: Any, accumulate: int | None, context: Context, epoch: int = 0
    ) -> None:
        """`epoch` is the first one, for a script that builds a new loader in each."""
        self._zipped = isinstance(loaders, tuple)
        if self._zipped and not loaders:
            raise ValueError("run.steps got an empty tuple. Pass a loader, or a tuple of loaders.")
        each = loaders if self._zipped else [loaders]
        self._sources = [_source(one, index, context, epoch) for index, one in enumerate(each)]
        self._accumulate, self._context = accumulate, context
        self.epoch = epoch
        self._cursors = [Cursor() for _ in self._sources]
        self._order_seed = context.seed
        self._loaded: list[Any] = []  # the sources' stored states, until they have taken them on

    @property
    def facts(self) -> dict[str, Any]:
        columns = {key: [s.facts[key] for s in self._sources] for key in self._sources[0].facts}
        return {key: values if self._zipped else values[0] for key, values in columns.items()}

    @property
    def is_mid_epoch(self) -> bool:
        return self._cursors[0].offset > 0

    @property
    def steps_per_epoch(self) -> int | None:
        """On this rank. None if no loader knows its length."""
        return self._steps_after([0] * len(self._sources))

    def steps_left(self, epochs: int) -> int | None:
        rest, whole = self._steps_after([c.offset for c in self._cursors]), self.steps_per_epoch
        return None if rest is None or whole is None else rest + whole * (epochs - self.epoch - 1)

    def _steps_after(self, offsets: list[int]) -> int | None:
        lengths = [s.batches_after(n) for s, n in zip(self._sources, offsets, strict=True)]
        known = [length for length in lengths if length is not None]
        return -(-min(known) // (self._accumulate or 1)) if known else None

    def state(self) -> dict[str, Any]:
        states = self._loaded or [source.state() for source in self._sources]
        return {
            "epoch": self.epoch,
            "order_seed": self._order_seed,
            "sources": [
                {"layout": source.layout, "state": state, **cursor._asdict()}
                for source, state, cursor in zip(self._sources, states, self._cursors, strict=True)
            ],
        }

    def load(self, state: dict[str, Any], allowed: list[str]) -> list[Change]:
        """Go to a stored position. One that the loaders cannot reach may end its epoch early."""
        self.epoch = state["epoch"]
        stored = state["sources"]
        then, now = [s["layout"] for s in stored], [source.layout for source in self._sources]
        if then == now:
            self._cursors = [Cursor(s["offset"], s["stream"], s["before"]) for s in stored]
            for source, entry in zip(self._sources, stored, strict=True):
                source.load(entry["state"])
            self._loaded = [entry["state"] for entry in stored]
            if self.is_mid_epoch:  # a new seed must not reshuffle an epoch that is under way
                self._order_seed = state["order_seed"]
        elif stored[0]["offset"] and not is_allowed("run.position", allowed):
            raise ChangeError(
                f"The run stopped within epoch {self.epoch}, reading {' and '.join(then)}. That "
                f"place cannot be found in {' and '.join(now)}. Resume as before; or give up the "
                "rest of this epoch with allow_change=['run.position']."
            )
        elif stored[0]["offset"]:
            console.get_logger("steadyrun").warning("Skipping the rest of epoch %d.", self.epoch)
            self.epoch += 1
        return []

    def batches(self) -> Iterator[Step]:
        """What remains of this epoch. Commit each step before asking for the next."""
        epoch, first = self.epoch, not self.is_mid_epoch
        for payload, cursors, last in self._batches():
            yield Step(payload, epoch, first, last, cursors)
            del payload  # or it would stay in memory while the next is read
            first = False
        if first:
            raise ValueError(
                f"The loader is empty: it gave no batch in epoch {epoch}. Is the dataset "
                "empty, or smaller than one batch on every rank with drop_last=True, or "
                "a stream that can be read only once?"
            )

    def commit(self, step: Step) -> None:
        """Move the position past `step`, which for an epoch's last is into the next epoch."""
        self._cursors = list(step.cursors)
        if step.epoch_end:
            self.end_epoch()

    def close(self) -> None:
        """Also lets go of the loaders: the garbage collector ends their workers only slowly."""
        while self._sources:
            self._sources.pop().close()

    def end_epoch(self) -> None:
        """Give up what remains of this epoch, as after a `break`."""
        self.epoch += 1
        self._cursors = [cursor._replace(offset=0) for cursor in self._cursors]
        self._order_seed = self._context.seed

    def _batches(self) -> Iterator[_Batch]:
        pairs = list(zip(self._sources, self._cursors, strict=True))
        if self._loaded:
            for source, cursor in pairs:
                source.rewind(self.epoch, cursor, self._order_seed)
            if not self.is_mid_epoch:
                for source in self._sources:
                    source.catch_up()
        epochs = [source.epoch(self.epoch, cursor, self._order_seed) for source, cursor in pairs]
        batches = _zipped(epochs) if self._zipped else _alone(epochs[0])
        must_vote = self._context.team.size > 1 and any(s.may_be_uneven for s in self._sources)
        if self.is_mid_epoch:
            self._replay(epochs)
            if must_vote:  # the checkpoint was taken with one more batch read, for the vote
                batches = chain(list(islice(batches, 1)), batches)
            self._catch_up()
        self._loaded = []
        if must_vote:
            batches = _ending_together(batches, self._context.team)
        return _grouped(batches, self._accumulate) if self._accumulate else batches

    def _replay(self, epochs: list[Epoch]) -> None:
        """The streams take turns, as they did then."""
        streams = [index for index, source in enumerate(self._sources) if source.replays]
        total = self._cursors[streams[0]].offset if streams else 0
        for done in range(total):
            if any(next(epochs[index], None) is None for index in streams):
                raise ChangeError(
                    f"The stream ended after {done:,} batches, but the run had read {total:,} "
                    "in this epoch. Resume with the same data, or start a new folder."
                )
            self._context.replaying("the stream", done + 1, total)

    def _catch_up(self) -> None:
        """A generator stays as it is if one of its holders has yet to repeat some draws."""
        behind = [(s.generators, s.generators.get()) for s in self._sources if not s.can_catch_up]
        for source in self._sources:
            if source.can_catch_up:
                source.catch_up()
        for generators, states in behind:
            generators.set(states)


def _alone(epoch: Epoch) -> Iterator[_Batch]:
    return ((data, [cursor], last) for data, (cursor, last) in epoch)


def _zipped(epochs: list[Epoch]) -> Iterator[_Batch]:
    for row in zip(*epochs, strict=False):
        data, labels = zip(*row, strict=True)
        cursors, lasts = zip(*labels, strict=True)
        yield data, list(cursors), any(lasts)
        if any(lasts):
            return


def _grouped(batches: Iterator[_Batch], size: int) -> Iterator[_Batch]:
    while group := list(islice(batches, size)):
        _, cursors, last = group[-1]
        yield [data for data, _, _ in group], cursors, last
        del group


def _ending_together(batches: Iterator[_Batch], team: Team) -> Iterator[_Batch]:
    """End the epoch on all ranks when one runs out.

    Each vote is cast a batch early and read a batch later, so that nobody waits for it.
    """
    ahead: deque[tuple[_Batch | None, Callable[[], list[float]]]] = deque()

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


def _source(loader: Any, index: int, context: Context, epoch: int) -> Source:
    name = type(loader).__name__
    if isinstance(loader, Iterator) and not isinstance(loader, IterableDataset):
        raise TypeError(
            f"run.steps got a one-shot iterator ({name}), which cannot be resumed. Pass the "
            "DataLoader itself, without iter(), enumerate(), zip() or cycle(): a tuple of loaders "
            "is zipped, run.step counts, and steps= repeats the data."
        )
    is_stream = isinstance(getattr(loader, "dataset", loader), IterableDataset)
    is_dataset = isinstance(loader, (Dataset, torch.Tensor, str, dict)) and not is_stream
    if is_dataset or not isinstance(loader, Iterable):
        raise TypeError(
            f"run.steps needs a DataLoader, not a {name}. Wrap a dataset in DataLoader(...); "
            "for a loop with no data, call run.steps(steps=N)."
        )
    if isinstance(loader, Sequence):
        loader = DataLoader(loader, batch_size=None, collate_fn=_as_it_is)  # type: ignore[arg-type]
    if iterates_as_torch_does(loader) and not is_stream:
        return Mapped(loader, index, context, epoch)
    shared_out = context.sharded or _is_shared_out(loader)
    if context.team.size > 1 and not is_stream and not shared_out:
        raise TypeError(
            f"A {name} has its own way to iterate, so its batches cannot be dealt out among the "
            "ranks. Give each rank its own share and pass sharded=True, or use a plain DataLoader."
        )
    return Stream(loader, index, context)


def _is_shared_out(loader: object) -> bool:
    inner = [parts(part) for part in parts(loader) if isinstance(part, DataLoader)]
    return all(
        any(isinstance(p, DistributedSampler) for p in one) for one in inner or [parts(loader)]
    )


def _as_it_is(batch: Any) -> Any:
    return batch
