"""A map-style loader, which resumes by skipping indices and reads no consumed sample."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from torch.utils.data import DataLoader

from steadyrun import seeding
from steadyrun.data._fetch import Fetcher
from steadyrun.data._generators import Attached
from steadyrun.data._order import Order, with_last
from steadyrun.data._source import Context, Cursor, epoch_setters, has_state, length_of, parts
from steadyrun.errors import UsageError


class Mapped:
    def __init__(self, loader: DataLoader[Any], index: int, context: Context) -> None:
        self._index, self._context = index, context
        team = context.team
        order = self._order = Order(loader, team.rank, team.size, context.sharded)
        self._setters = epoch_setters(loader)
        # Persistent workers hold copies of the dataset that set_epoch would never reach.
        stale = epoch_setters(loader.dataset) or epoch_setters(loader.collate_fn)
        persistent = loader.persistent_workers and not stale
        self._fetcher = Fetcher(loader, persistent=persistent, device=context.device)

        in_dataset = {id(part) for part in parts(loader.dataset)}
        samplers = [part for part in parts(order.sampler) if id(part) not in in_dataset]
        self._generators = Attached(samplers)
        # The user's own sampler may count its epochs, or shuffle a list in place.
        self._may_remember = not has_state(order.sampler) and any(
            not type(part).__module__.startswith(("torch.", "builtins")) for part in samplers
        )
        self._at_epoch_start: Any = None
        self._stored: Any = None

        self.facts = {
            "dataset_length": length_of(loader.dataset),
            "batch_size": order.batch_size or getattr(order.sampler, "batch_size", None),
        }
        self.may_be_uneven = order.is_private
        unit = "samples" if order.batch_size else f"batches of {self.facts['batch_size']}"
        self.layout = f"{unit} from a {type(order.sampler).__name__}"
        if order.is_private:
            self.layout += f" on each of {team.size} ranks"

    def batches_after(self, offset: int) -> int | None:
        return self._order.rounds_after(offset)

    def close(self) -> None:
        self._fetcher.close()

    def state(self) -> Any:
        return {"epoch_start": self._at_epoch_start, "now": self._sampler_state()}

    def load(self, state: Any) -> None:
        self._stored = state

    def epoch(
        self, epoch: int, cursor: Cursor, order_seed: int
    ) -> Iterator[tuple[Any, tuple[Cursor, bool]]]:
        stored, self._stored = self._stored, None
        if stored is not None:
            self._redraw_epochs_before(epoch, order_seed)
            self._set_sampler_state(stored["epoch_start" if cursor.offset else "now"])
        self._at_epoch_start = self._sampler_state()
        items = self._draw(epoch, order_seed)
        if stored is not None and cursor.offset and self._order.is_drawn_whole:
            self._set_sampler_state(stored["now"])  # the loop's body may have changed it since
        if self._order.is_dealt:
            items = self._same_on_all_ranks(items)

        tasks = (
            (indices, (Cursor(offset), last))
            for (indices, offset), last in with_last(self._order.rounds(items, cursor.offset))
        )
        seed, rank = self._context.seed, self._context.team.rank

        def seed_for(label: tuple[Cursor, bool] | None) -> int:
            offset = label[0].offset if label else 0
            return seeding.derive(seed, "fetch", self._index, epoch, offset, rank)

        return self._fetcher.fetch(tasks, seed_for)

    def _draw(self, epoch: int, order_seed: int) -> Iterator[Any]:
        # Alike on every rank, so that a sampler that shuffles and then takes its share is right.
        seeding.reseed(seeding.derive(order_seed, "set_epoch", self._index, epoch))
        for set_epoch in self._setters:
            set_epoch(epoch)
        return self._order.draw(seeding.derive(order_seed, "order", self._index, epoch))

    def _redraw_epochs_before(self, epoch: int, order_seed: int) -> None:
        if self._may_remember and self._order.is_drawn_whole:
            for earlier in range(epoch):
                self._draw(earlier, order_seed)
                self._context.replaying("the sampler's epochs", earlier + 1, epoch)

    def _sampler_state(self) -> Any:
        sampler = self._order.sampler
        own = copy.deepcopy(sampler.state_dict()) if has_state(sampler) else None
        return {"generators": self._generators.get(), "own": own}

    def _set_sampler_state(self, state: Any) -> None:
        if state["own"] is not None and has_state(self._order.sampler):
            self._order.sampler.load_state_dict(state["own"])
        self._generators.set(state["generators"])

    def _same_on_all_ranks(self, items: Iterator[Any]) -> Iterator[Any]:
        head = list(islice(items, 64))
        views = self._context.team.exchange((self.facts, repr(head)))
        if any(view != views[0] for view in views):
            raise UsageError(
                "The ranks' loaders differ in their order or length, so their batches cannot be "
                "dealt out. If each rank already has its own share, pass sharded=True to "
                "run.steps. Otherwise build the loader, and seed its generator, alike on all."
            )
        return chain(head, items)
