"""A map-style loader, which resumes by skipping indices and reads no consumed sample."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import xxhash
from torch.utils.data import DataLoader

from steadyrun import console, seeding
from steadyrun._data._fetch import Fetcher
from steadyrun._data._generators import Attached, Counters
from steadyrun._data._order import Order, in_bursts, with_last
from steadyrun._data._parts import around, epoch_setters, parts, subsets
from steadyrun._data._remembered import Remembered
from steadyrun._data._source import Context, Cursor, Epoch, has_state, length_of
from steadyrun.errors import UsageError

_COMPARED_ITEMS = 64


class Mapped:
    replays = False

    def __init__(self, loader: DataLoader[Any], index: int, context: Context, epoch: int) -> None:
        self._first_epoch = epoch
        self._dataset, self._index, self._context = loader.dataset, index, context
        team = context.team
        order = self._order = Order(loader, team.rank, team.size, context.sharded)
        self._setters = epoch_setters(loader)
        # Persistent workers hold copies of the dataset that set_epoch would never reach.
        stale = epoch_setters(loader.dataset) or epoch_setters(loader.collate_fn)
        persistent = loader.persistent_workers and not stale
        self._fetcher = Fetcher(loader, persistent=persistent, device=context.device)

        others = around(loader, order.sampler)
        samplers = parts(order.sampler, without=others)
        self.generators = Attached(samplers)
        self._sampler_setters = epoch_setters(order.sampler, without=others)
        self._counters = Counters(samplers)
        self._remembered = Remembered(samplers, others)
        # The user's own sampler may count its epochs, or shuffle a list in place.
        self._may_remember = not has_state(order.sampler) and any(
            not type(part).__module__.startswith(("torch.", "builtins")) for part in samplers
        )
        self._first: Any = None  # the sampler's state before the run's first epoch
        self._at_epoch_start: Any = None
        self._order_hash: str | None = None
        self._stored: Any = None  # what a resume began with

        self.facts = {
            "dataset_length": length_of(loader.dataset),
            "batch_size": order.batch_size or getattr(order.sampler, "batch_size", None),
        }
        self.may_be_uneven = order.is_private
        unit = "samples" if order.batch_size else f"batches of {self.facts['batch_size']}"
        self.layout = f"{unit} from a {type(order.sampler).__name__}"
        if order.is_private:
            self.layout += f" on each of {team.size} ranks"

    @property
    def can_catch_up(self) -> bool:
        return self._order.is_drawn_whole

    def batches_after(self, offset: int) -> int | None:
        return self._order.rounds_after(offset)

    def close(self) -> None:
        self._fetcher.close()

    def state(self) -> Any:
        states = {"first": self._first, "epoch_start": self._at_epoch_start}
        states |= {"first_epoch": self._first_epoch}
        states |= {"now": self._sampler_state(), "remembered": self._remembered.state()}
        return {**states, "order": self._order_hash, "subsets": subsets(self._dataset)}

    def load(self, state: Any) -> None:
        if state.get("subsets") and state["subsets"] != subsets(self._dataset):
            console.warn(
                "The dataset is another Subset than before the resume, so training may now see "
                "samples that were held out. Seed the split, or make it inside the with block."
            )
        if state["first"] is not None:  # else it was saved before its first epoch
            self._stored, self._first = state, state["first"]
            self._first_epoch = state.get("first_epoch", 0)
            self._remembered.load(state.get("remembered", {}))  # older checkpoints have none

    def rewind(self, epoch: int, cursor: Cursor, order_seed: int) -> None:
        if self._stored is not None and self._may_remember and self._order.is_drawn_whole:
            self._set_sampler_state("first")  # the user may track, and so have restored, it
            for earlier in range(self._first_epoch, epoch):
                self._draw(earlier, order_seed, self._sampler_setters)
                self._context.replaying("the sampler's epochs", earlier + 1, epoch)

    def catch_up(self) -> None:
        if self._stored is not None:
            self._set_sampler_state("now")

    def epoch(self, epoch: int, cursor: Cursor, order_seed: int) -> Epoch:
        stored = self._stored if cursor.offset else None
        if stored is not None:
            self._set_sampler_state("epoch_start")
        self._at_epoch_start = self._sampler_state()
        self._first = self._first or self._at_epoch_start
        self._remembered.watch()
        items = self._draw(epoch, order_seed, self._setters)
        self._remembered.note_changes()
        head = list(islice(items, _COMPARED_ITEMS))
        self._check_order(head, stored and stored["order"])
        items = chain(head, items)

        def seed_at(offset: int) -> int:
            seed, rank = self._context.seed, self._context.team.rank
            return seeding.derive(seed, "fetch", self._index, epoch, offset, rank)

        tasks: Iterator[tuple[Any, int, tuple[Cursor, bool]]] = (
            (indices, seed_at(offset), (Cursor(offset), last))
            for (indices, offset), last in with_last(self._order.rounds(items, cursor.offset))
        )
        if self._order.is_drawn_whole:  # so working ahead runs none of the user's code
            tasks = in_bursts(tasks)
        return self._fetcher.fetch(tasks, seed_at(0))

    def _draw(self, epoch: int, order_seed: int, setters: list[Any]) -> Iterator[Any]:
        # Alike on every rank, so that a sampler that shuffles and then takes its share is right.
        seeding.reseed(seeding.derive(order_seed, "set_epoch", self._index, epoch))
        for set_epoch in setters:
            set_epoch(epoch)
        return self._order.draw(seeding.derive(order_seed, "order", self._index, epoch))

    def _sampler_state(self) -> Any:
        sampler = self._order.sampler
        own = copy.deepcopy(sampler.state_dict()) if has_state(sampler) else None
        return {"generators": self.generators.get(), "counters": self._counters.get(), "own": own}

    def _set_sampler_state(self, moment: str) -> None:
        state = self._stored[moment]
        if state["own"] is not None and has_state(self._order.sampler):
            self._order.sampler.load_state_dict(state["own"])
        self.generators.set(state["generators"])
        self._remembered.set(moment)
        states = [self._stored[key] for key in ("first", "epoch_start", "now")]
        self._counters.set(state["counters"], [other["counters"] for other in states])

    def _check_order(self, head: list[Any], expected: str | None) -> None:
        self._order_hash = xxhash.xxh3_64_hexdigest(repr(head).encode())
        if expected not in (None, self._order_hash):
            console.warn(
                "The sampler gives another order than before the resume, so the rest of this "
                "epoch may repeat or miss samples. Have the data or its batching changed?"
            )
        if self._order.is_dealt:
            view = self.facts, self._order_hash, subsets(self._dataset)
            if any(other != view for other in self._context.team.exchange(view)):
                raise UsageError(
                    "The ranks' loaders differ in their order or length, or in their Subset, so "
                    "their batches cannot be dealt out. If each rank already has its own share, "
                    "pass sharded=True to run.steps. Otherwise build the loader, and seed its "
                    "generator and any split, alike on all."
                )
