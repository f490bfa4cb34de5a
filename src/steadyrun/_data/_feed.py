"""The steps of a run, from its loaders, with a position that a checkpoint can hold."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from steadyrun import console
from steadyrun._changes import Change, is_allowed
from steadyrun._data import _libraries
from steadyrun._data._mapped import Mapped
from steadyrun._data._parts import Parts
from steadyrun._data._ranks import Batch, ending_together, refusing_identical, refusing_unlike
from steadyrun._data._source import Context, Drawn, Epoch, Position, Source
from steadyrun._data._stream import Stream
from steadyrun._data._stream_parts import has_distributed_sampler, iterates_as_torch_does
from steadyrun._nested import StateDict
from steadyrun.errors import ChangeError


@dataclass(slots=True)
class Step:
    payload: Any
    epoch: int
    epoch_start: bool
    epoch_end: bool
    offsets: Sequence[int] = ()  # the position after it
    size: int = 1  # with `microbatches`, its batches over all ranks


class Feed:
    """The position counts what was handed to the loop, never what was prefetched.

    Nothing of an epoch is read or drawn before `batches` is asked for it.
    """

    def __init__(
        self, loaders: Any, accumulate: int | None, context: Context, epoch: int = 0
    ) -> None:
        """`epoch` is the first one, for a script that builds a new loader in each."""
        self._zipped = isinstance(loaders, tuple)
        if self._zipped and not loaders:
            raise ValueError("run.steps got an empty tuple. Pass a loader, or a tuple of loaders.")
        each = loaders if self._zipped else [loaders]
        self._at = Position(epoch, epoch, context.seed)
        self._sources = [_source(one, index, context, self._at) for index, one in enumerate(each)]
        self._streams = {i: one for i, one in enumerate(self._sources) if isinstance(one, Stream)}
        self._accumulate, self._context = context.microbatches or accumulate, context
        self._offsets: Sequence[int] = [0] * len(self._sources)
        self._running: Iterator[Batch] | None = None
        self._loaded: list[StateDict] = []  # the sources' stored states, until they take them on
        self._allowed: list[str] = []
        self._is_new = True

    @property
    def epoch(self) -> int:
        return self._at.epoch

    @property
    def facts(self) -> StateDict:
        columns = {key: [s.facts[key] for s in self._sources] for key in self._sources[0].facts}
        return {key: values if self._zipped else values[0] for key, values in columns.items()}

    @property
    def is_mid_epoch(self) -> bool:
        return self._offsets[0] > 0

    @property
    def steps_per_epoch(self) -> int | None:
        """On this rank. None if no loader knows its length."""
        return self._steps_after([0] * len(self._sources))

    def steps_left(self, epochs: int) -> int | None:
        rest, whole = self._steps_after(self._offsets), self.steps_per_epoch
        return None if rest is None or whole is None else rest + whole * (epochs - self.epoch - 1)

    def _steps_after(self, offsets: Sequence[int]) -> int | None:
        lengths = [s.batches_after(n) for s, n in zip(self._sources, offsets, strict=True)]
        known = [length for length in lengths if length is not None]
        return -(-min(known) // (self._accumulate or 1)) if known else None

    def state(self) -> StateDict:
        pairs = list(zip(self._sources, self._offsets, strict=True))
        states = self._loaded or [source.state(offset) for source, offset in pairs]
        sources = [
            {"layout": source.layout, "state": state, "offset": offset}
            for (source, offset), state in zip(pairs, states, strict=True)
        ]
        return {**asdict(self._at), "seed": self._context.seed, "sources": sources}

    def load(self, state: StateDict, allowed: list[str]) -> list[Change]:
        """Go to a stored position. One that the loaders cannot reach may end its epoch early."""
        differences, at = self._load(state, allowed), self._at
        is_second = at.epoch == at.first_epoch + 1 and not self.is_mid_epoch
        if self._context.nested and is_second and any(differences):
            # After one epoch, nothing shows whether the script builds other data for each.
            console.warn("Epoch %d has other data than epoch %d had.", at.epoch, at.epoch - 1)
            return []
        return self._other_data(differences)

    def follow(self, earlier: Feed) -> None:
        """Take over from the last epoch's feed, whose loaders may share parts with these."""
        for source, old in zip(self._sources, earlier._sources, strict=False):
            source.attributes.follow(old.attributes)

    def lend(self, state: StateDict) -> bool:
        """If the loaders read the data that `state` was taken from, leave them as it has them."""
        copies = [source.attributes.snapshot() for source in self._sources]
        if is_other_data := any(self._load(state, ["run.position"])):
            for source, copy in zip(self._sources, copies, strict=True):
                source.attributes.restore(copy)
        return not is_other_data

    def _load(self, state: StateDict, allowed: list[str]) -> list[str | None]:
        at, stored, self._allowed = self._at, state["sources"], allowed
        at.epoch, at.first_epoch, self._is_new = state["epoch"], state["first_epoch"], False
        then, now = [s["layout"] for s in stored], [source.layout for source in self._sources]
        if then != now:
            if stored[0]["offset"] and not is_allowed("run.position", allowed):
                raise ChangeError(
                    f"The run stopped within epoch {at.epoch}, reading {' and '.join(then)}. That "
                    f"place cannot be found in {' and '.join(now)}. Resume as before; or give up "
                    "the rest of this epoch with allow_change=['run.position']."
                )
            if stored[0]["offset"]:
                console.get_logger("steadyrun").warning("Skipping the rest of epoch %d.", at.epoch)
                at.epoch += 1
            return []

        offsets = self._offsets = [entry["offset"] for entry in stored]
        if self.is_mid_epoch:
            at.order_seed, at.new_seeds = state["order_seed"], list(state["new_seeds"])
            if state["seed"] != self._context.seed:
                at.new_seeds.append((self._context.seed, offsets))
        self._loaded = [entry["state"] for entry in stored]
        each = zip(self._sources, self._loaded, offsets, strict=True)
        differences = [source.load(one, offset) for source, one, offset in each]
        for source in self._sources:
            source.catch_up()
        return differences

    def batches(self) -> Iterator[Step]:
        """What remains of this epoch. Commit each step before asking for the next."""
        epoch, first = self.epoch, not self.is_mid_epoch
        self._running = self._running or self._open()
        while self._at.epoch == epoch and self._running and (batch := next(self._running, None)):
            step = Step(batch[0], epoch, first, batch[2], batch[1])
            if self._context.microbatches is not None:
                team = self._context.team
                step.size, step.payload = len(step.payload), step.payload[team.rank :: team.size]
            yield step
            del batch, step  # or it would stay in memory while the next is read
            first = False
        for stream in self._streams.values():
            stream.leave()
        if first:
            raise ValueError(
                f"The loader is empty: it gave no batch in epoch {epoch}. Is the dataset "
                "empty, or smaller than one batch on every rank with drop_last=True, or "
                "a stream that can be read only once?"
            )

    def commit(self, step: Step) -> None:
        """Move the position past `step`, which for an epoch's last is into the next epoch."""
        self._offsets = step.offsets
        if step.epoch_end:
            self._next_epoch()
        for index, stream in self._streams.items():
            stream.commit(step.offsets[index], step.epoch_end)

    def end_epoch(self) -> None:
        """Give up what remains of this epoch, as after a `break`."""
        if self.is_mid_epoch and self._running is None:
            self._running = self._open()  # the loaders must have read what they had then
        self._next_epoch()
        for stream in self._streams.values():
            stream.leave()

    def rewind(self) -> bool:
        """Close, and leave the loaders as they were before it read them, if that can be done."""
        attributes = [source.attributes for source in self._sources]
        for source in self._sources:
            if isinstance(source, Mapped):
                source.set_first_epoch()
        self.close()
        return all([one.rewind() for one in attributes])  # noqa: C419

    def refuse_leftovers(self, state: StateDict) -> None:
        """After a rollback's `load`. Nothing undoes a switch such as `if epoch >= 90:`."""
        pairs = zip(self._sources, state["sources"], strict=False)
        if any(
            s.layout == then["layout"] and s.has_newly_moved(then["state"]) for s, then in pairs
        ):
            raise ChangeError("The script has changed its dataset since the checkpoint.")

    def note_samples(self) -> None:
        """Before an epoch's first batch is asked for: make `drawn` possible."""
        for source in self._sources:
            source.note_samples()

    def drawn(self, step: Step) -> list[tuple[Any, list[Drawn]]]:
        """This rank's batches in the newest step, each with its origin in every loader."""
        team, is_picked = self._context.team, self._context.microbatches is not None
        batches = step.payload if self._accumulate else [step.payload]
        count = step.size if is_picked else len(batches)
        each = (s.drawn(n, count) for s, n in zip(self._sources, step.offsets, strict=True))
        origins = list(map(list, zip(*each, strict=True)))
        mine = origins[team.rank :: team.size] if is_picked else origins
        return list(zip(batches, mine, strict=True))

    def close(self) -> None:
        """Also lets go of the loaders: the garbage collector ends their workers only slowly."""
        self._running, self._streams = None, {}
        while self._sources:
            self._sources.pop().close()

    def _next_epoch(self) -> None:
        was_open, self._running = self._running is not None, None
        for source in self._sources if was_open else ():
            source.end_epoch()
        self._offsets = [0] * len(self._sources)
        self._at.epoch += 1
        self._at.order_seed, self._at.new_seeds = self._context.seed, []

    def _open(self) -> Iterator[Batch]:
        team, layout, sources = self._context.team, self._context.layout, self._sources
        epochs = [source.epoch(n) for source, n in zip(sources, self._offsets, strict=True)]
        if self.is_mid_epoch:
            self._replay(epochs)
            self._catch_up()
        is_picked = self._context.microbatches is not None
        if layout.is_split:
            for index in self._streams if is_picked else range(len(sources)):
                epochs[index] = refusing_unlike(epochs[index], self._context)
        batches = _zipped(epochs) if self._zipped else _alone(epochs[0])
        if layout.count > 1 and self._is_new and all(s.may_be_identical for s in sources):
            batches = refusing_identical(batches, team, layout)
        if team.size > 1 and not is_picked and any(source.may_be_uneven for source in sources):
            batches = ending_together(batches, team)
        self._loaded, self._is_new = [], False
        return _grouped(batches, self._accumulate) if self._accumulate else batches

    def _replay(self, epochs: list[Epoch]) -> None:
        """The streams take turns, as they did then."""
        streams = {index: stream for index, stream in self._streams.items() if stream.replays}
        total = max((self._offsets[index] for index in streams), default=0)
        for done in range(total):
            if any(next(epochs[index], None) is None for index in streams):
                raise ChangeError(
                    f"The stream ended after {done:,} batches, but the run had read {total:,} "
                    "in this epoch. Resume with the same data, or start a new folder."
                )
            self._context.replaying("the stream", done + 1, total)
        if self._streams:
            may_differ = is_allowed("run.data", self._allowed)
            found = [stream.judge_replay(may_differ) for stream in self._streams.values()]
            self._other_data([one for each in self._context.team.exchange(found) for one in each])

    def _other_data(self, differences: list[str | None]) -> list[Change]:
        how = next(filter(None, differences), None)
        if how is not None and not is_allowed("run.data", self._allowed):
            raise ChangeError(
                f"The loader's data is not what the run has trained on so far: {how}. Resume with "
                "the same data (a random split needs a seed, and what the loop changes must be "
                "tracked), use a new folder, or go on with "
                f"Run(..., allow_change={[*self._allowed, 'run.data']!r})."
            )
        return [] if how is None else [Change("run.data", "as at the checkpoint", how)]

    def _catch_up(self) -> None:
        """A generator stays as it is if one of its holders has yet to repeat some draws."""
        behind = [(s, s.attributes.snapshot()) for s in self._sources if not s.can_catch_up]
        for stream in self._streams.values():
            stream.read_ahead()
        for source in self._sources:
            if source.can_catch_up:
                source.catch_up()
        for source, copies in behind:
            source.attributes.restore(copies)


def _alone(epoch: Epoch) -> Iterator[Batch]:
    return ((data, [offset], last) for data, (offset, last) in epoch)


def _zipped(epochs: list[Epoch]) -> Iterator[Batch]:
    for row in zip(*epochs, strict=False):
        data, labels = zip(*row, strict=True)
        offsets, lasts = zip(*labels, strict=True)
        yield data, list(offsets), any(lasts)
        if any(lasts):
            return


def _grouped(batches: Iterator[Batch], size: int) -> Iterator[Batch]:
    while group := list(islice(batches, size)):
        _, offsets, last = group[-1]
        yield [data for data, _, _ in group], offsets, last
        del group


def _source(loader: Any, index: int, context: Context, at: Position) -> Source:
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
        return Mapped(loader, index, context, at)
    parts = Parts(loader)
    is_prepared = any(map(_libraries.is_prepared, parts.readers()))
    is_shared_out = context.sharded or is_prepared or has_distributed_sampler(parts)
    if context.layout.count > 1 and not is_stream and not is_shared_out:
        raise TypeError(
            f"A {name} has its own way to iterate, so its batches cannot be dealt out among the "
            "ranks. Give each rank its own share and pass sharded=True, or use a plain DataLoader."
        )
    return Stream(parts, index, context, at)


def _as_it_is(batch: object) -> object:
    return batch
