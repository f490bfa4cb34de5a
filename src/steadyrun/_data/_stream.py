"""Data that can only be read from the start, and resumes by replay or by its own state."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from steadyrun import console, seeding
from steadyrun._data import _workers
from steadyrun._data._copies import Copy
from steadyrun._data._fingerprint import fingerprint
from steadyrun._data._generators import Attached
from steadyrun._data._order import with_last
from steadyrun._data._parts import epoch_setters, named_parts, parts, samplers_within
from steadyrun._data._remembered import Remembered
from steadyrun._data._source import Context, Cursor, Epoch, has_state, length_of


def iterates_as_torch_does(loader: object) -> bool:
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__


def _keeps_workers(part: object) -> bool:
    return isinstance(part, DataLoader) and part.persistent_workers


class Stream:
    may_be_uneven = replays = can_catch_up = True

    def __init__(self, loader: Iterable[Any], index: int, context: Context) -> None:
        self._loader, self._index, self._context = loader, index, context
        self._setters = epoch_setters(loader)
        self.generators = Attached(parts(loader))
        self._at_epoch_start: Any = None
        self._first_batch: str | None = None  # the epoch's, as a hash
        self._stored: Any = None

        inner = [part for part in parts(loader) if isinstance(part, (DataLoader, IterableDataset))]
        tracked = [p for p in named_parts(loader) + inner if has_state(p) and context.holds(p)]
        self._stateful: Any = next((p for p in tracked if isinstance(p, Iterable)), None)
        for holder in (loader, *(part for part in inner if isinstance(part, DataLoader))):
            workers = getattr(holder, "num_workers", 0)
            if workers and any(part is self._stateful for part in parts(holder)[1:]):
                raise ValueError(
                    f"The stream is tracked, but with num_workers={workers} its state lives in "
                    "the workers. Use num_workers=0; or track a torchdata StatefulDataLoader; or "
                    "leave the stream untracked, and it is replayed."
                )
        if not iterates_as_torch_does(loader) and any(map(_keeps_workers, inner)):
            console.warn(
                "This %s starts its own workers and keeps them between epochs, so a resume will "
                "not be exact. Build it with persistent_workers=False.",
                type(loader).__name__,
            )
        samplers, others = samplers_within(loader) if self._stateful is None else ([], [])
        self._remembered = Remembered(samplers, others)
        workers = getattr(loader, "num_workers", 0)
        length = length_of(getattr(loader, "dataset", loader))
        self.facts = {"dataset_length": length, "batch_size": getattr(loader, "batch_size", None)}
        self.layout = (
            f"a stream with batch_size={self.facts['batch_size']} and num_workers={workers} "
            f"on {context.team.size} rank(s)"
        )

    def batches_after(self, offset: int) -> int | None:
        length = self.facts["dataset_length"]
        size = self.facts["batch_size"] or 1
        return None if length is None else max(-(-length // size) - offset, 0)

    def close(self) -> None:
        """A stream's workers end with each epoch's iterator."""

    def state(self) -> Any:
        self._remembered.note_changes(go_on=True)  # its samplers draw as the epoch goes on
        states = {"epoch_start": self._at_epoch_start, "now": self.generators.get()}
        return {**states, "remembered": self._remembered.state(), "first_batch": self._first_batch}

    def load(self, state: Any) -> None:
        self._stored = state
        self._remembered.load(state.get("remembered", {}))  # older checkpoints have none

    def rewind(self, epoch: int, cursor: Cursor, order_seed: int) -> None:
        """Let a tracked stream run out as it did then: once, though its state may not show it."""
        if self._stateful is None or cursor.stream is None or cursor.offset:
            return
        offset, state = cursor.before or (0, None)  # older checkpoints have none
        if state is None or not list(islice(self._read(epoch - 1, offset, order_seed, state), 2)):
            next(self._read(epoch - 1, offset + 1, order_seed, cursor.stream), None)

    def catch_up(self) -> None:
        if self._stored is not None:
            self.generators.set(self._stored["now"])
            self._remembered.set("now")

    def epoch(self, epoch: int, cursor: Cursor, order_seed: int) -> Epoch:
        if cursor.offset:
            self.generators.set(self._stored["epoch_start"])
            self._remembered.set("epoch_start")
        self._at_epoch_start = self.generators.get()
        self._remembered.note_changes()
        self._remembered.watch()

        own_state = cursor.stream if cursor.offset and self._stateful is not None else None
        self.replays = self.can_catch_up = own_state is None
        batches = self._read(epoch, 0 if self.replays else cursor.offset, order_seed, own_state)
        if self._stateful is None:
            then = self._stored.get("first_batch") if cursor.offset else None
            batches = self._compared(batches, then)
        # One batch is read ahead, which is how run.epoch_end is known.
        return (
            (batch, (self._settled(after, last), last))
            for (batch, after), last in with_last(batches)
        )

    def _compared(self, batches: Iterator[Any], then: str | None) -> Iterator[tuple[Any, Cursor]]:
        for batch, cursor in batches:
            if cursor.offset == 1:
                self._first_batch = fingerprint(batch)
                if then not in (None, self._first_batch):
                    console.warn(
                        "The stream begins otherwise than before the resume, so the rest of this "
                        "epoch may repeat or miss samples. Has the data changed? If the stream "
                        "shuffles a list in place, have it shuffle a copy."
                    )
            yield batch, cursor

    def _settled(self, cursor: Cursor, last: bool) -> Cursor:
        """If asking for more changed nothing, it may have run out within its last, short batch."""
        if self._stateful is None or (last and Copy(cursor.stream).matches(self._own_state())):
            return cursor
        return cursor._replace(before=(cursor.offset - 1, None))

    def _read(
        self, epoch: int, offset: int, order_seed: int, own_state: Any
    ) -> Iterator[tuple[Any, Cursor]]:
        rank, device = self._context.team.rank, self._context.device
        seed = seeding.derive(order_seed, "stream", self._index, epoch, rank)
        seeding.reseed(seed, device)
        for set_epoch in self._setters:
            set_epoch(epoch)
        if own_state is not None:
            self._stateful.load_state_dict(copy.deepcopy(own_state))  # it may go on changing it
        batches = self._start(seed)
        state = self._own_state() if own_state is None else own_state
        for position in count(offset + 1):
            seeding.reseed(seeding.derive(seed, position), device)
            try:
                batch = next(batches)
            except StopIteration:
                return
            before, state = (position - 1, state), self._own_state()
            yield batch, Cursor(position, state, before)

    def _own_state(self) -> Any:
        return None if self._stateful is None else copy.deepcopy(self._stateful.state_dict())

    def _start(self, seed: int) -> Iterator[Any]:
        loader: Any = self._loader
        if not iterates_as_torch_does(loader):
            return iter(self._loader)
        # Never persistent: workers take their seeds, and the stream's epoch, only as they start.
        batching = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        return _workers.start(_workers.rebuilt(loader, persistent=False, **batching), seed)
