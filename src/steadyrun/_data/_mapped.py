"""A map-style loader, which resumes by skipping indices and reads no consumed sample."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain, cycle, tee
from typing import Any

import numpy as np

from steadyrun import console, seeding
from steadyrun._data._attributes import Attributes, Copies, has_state
from steadyrun._data._copies import Copy
from steadyrun._data._fetch import Fetcher
from steadyrun._data._generators import Generator, get_state, set_state
from steadyrun._data._order import Items, Order, fingerprint_of, in_bursts, reordered, with_last
from steadyrun._data._outline import Outline
from steadyrun._data._parts import Loader, Parts, SetEpoch
from steadyrun._data._recognition import Recognition
from steadyrun._data._source import Context, Drawn, Epoch, Position, length_of
from steadyrun._nested import StateDict
from steadyrun._tensors import fingerprint
from steadyrun.errors import UsageError

_LONGEST_KEPT = 2**22  # indices of an order: 32 MB in each checkpoint


class Mapped:
    def __init__(self, loader: Loader, index: int, context: Context, at: Position) -> None:
        self._loader, self._index, self._context, self._at = loader, index, context, at
        layout = context.layout
        order = self._order = Order(loader, layout.share, layout.count, context.sharded)
        if context.microbatches is not None and order.is_shared_out:
            raise UsageError(
                "With microbatches=, the run shares out the batches, so the order must not depend "
                "on the process count. Leave out the DistributedSampler, and pass shuffle=True."
            )
        parts = self._parts = Parts(loader)
        others = parts.around(loader, order.sampler)
        samplers = parts.within(order.sampler, without=others)
        self._setters = parts.epoch_setters()
        self._sampler_setters = parts.epoch_setters(order.sampler, without=others)
        self.attributes = Attributes(samplers, samplers, others=others)
        # The user's own sampler may also keep what no checkpoint can hold, such as an iterator.
        is_own = any(not type(p).__module__.startswith(("torch.", "builtins")) for p in samplers)
        self._redraws = is_own and not has_state(order.sampler)
        # Its order may also follow from what training changes, such as the model, and is then kept.
        self._samplers_outline = Outline(samplers) if is_own and order.is_drawn_whole else None
        self._own_order: Copy | None = None

        self._generators = parts.generators(loader.dataset, loader.collate_fn)
        self._salt: str | None = fingerprint(list(map(get_state, self._generators)))
        self._fetcher = self._new_fetcher()
        self._known: Recognition | None = None
        self._workers_saw: dict[str, str] | None = None
        self._order_hash: str | None = None
        self._drawn: tuple[Iterator[Any], Copies] | None = None  # by `load`, for `epoch`
        self._noted: deque[Drawn] = deque()
        self._notes_samples = False

        self.facts = {
            "dataset_length": length_of(loader.dataset),
            "batch_size": order.batch_size or getattr(order.sampler, "batch_size", None),
        }
        self.may_be_uneven, self.can_catch_up = order.is_private, order.is_drawn_whole
        are_numbers = isinstance(loader.dataset, range) and loader.batch_sampler is None
        self.may_be_identical = not order.is_dealt and not are_numbers
        unit = "samples" if order.batch_size else f"batches of {self.facts['batch_size']}"
        self.layout = f"{unit} from a {type(order.sampler).__name__}"
        if order.is_private:
            self.layout += f" on each of {context.ranks} ranks"

    def batches_after(self, offset: int) -> int | None:
        return self._order.rounds_after(offset)

    def note_samples(self) -> None:
        self._notes_samples = True

    def drawn(self, offset: int, count: int) -> list[Drawn]:
        taken = []
        while self._noted and self._noted[0].offset <= offset:
            taken.append(self._noted.popleft())
        return taken[-count:]

    def _noting(self, tasks: Iterator[Any]) -> Iterator[Any]:
        self._noted.clear()
        for indices, seed, label in tasks:
            reread = partial(self._fetcher.samples, indices, seed)
            self._noted.append(Drawn(self._loader, label[0], indices, reread))
            yield indices, seed, label

    def close(self) -> None:
        self._fetcher.close()

    def state(self, offset: int) -> StateDict:
        state: StateDict = {"attributes": self.attributes.state(), "salt": self._salt}
        state["held"] = {key: get_state(generator) for key, generator in self._held().items()}
        known = self._known and self._known.state() | {"length": self.facts["dataset_length"]}
        state |= {"order": self._order_hash, "known": known, "own_order": None}
        if offset and self._samplers_outline and self._own_order and self._own_order.packed:
            outline = self._samplers_outline.state()
            state["own_order"] = {"items": self._own_order.packed, "outline": outline}
        return state

    def load(self, state: StateDict, offset: int) -> str | None:
        after_users_code = self._context.nested and not offset
        is_rebuilt = self.attributes.load(state["attributes"], after_users_code)
        is_seeded_anew = after_users_code and state["salt"] != self._salt
        for key, generator in self._held().items():
            if key in (state["held"] or ()) and not is_seeded_anew:
                set_state(generator, state["held"][key])
        if state["salt"] != self._salt:
            self._salt = state["salt"]
            self._fetcher = self._new_fetcher()
        then, difference = state["known"], None
        is_comparable = then is not None and then["length"] == self.facts["dataset_length"]
        self._known = Recognition(self._loader, self._parts, self._order, self._context)
        if is_comparable:
            difference = self._known.compare(self._fetcher, then, after_users_code)
        else:  # another length is a change of its own
            self._known.learn(self._fetcher)
        live = self.attributes.snapshot()
        self._redraw()  # what cannot be stored stays as that has rebuilt it
        self.attributes.restore({k: v for k, v in live.items() if k in state["attributes"]})
        own = state["own_order"] if is_comparable and not is_rebuilt else None
        if own and (outline := self._samplers_outline):
            outline.moved = set(own["outline"]["moved"])
            own = None if outline.since(own["outline"], False).otherwise else own["items"]
        if offset and not self._draw_again(state["order"] if is_comparable else None, own):
            return difference or "its sampler gives another order"
        return difference

    def has_newly_moved(self, state: StateDict) -> bool:
        then = state["known"]
        return bool(then and self._known and self._known.outline.has_newly_moved(then["outline"]))

    def set_first_epoch(self) -> None:
        """The dataset is known by the samples that it had then."""
        self._set_epoch(self._at.first_epoch, self._at.order_seed, self._datasets_setters())

    def catch_up(self) -> None:
        self.attributes.go_to("now")

    def end_epoch(self) -> None:
        self.attributes.end_epoch()

    def epoch(self, offset: int) -> Epoch:
        if self._known is None:
            self._known = Recognition(self._loader, self._parts, self._order, self._context)
            self._known.learn(self._fetcher)
        if self._loader.persistent_workers:  # they hold copies, which no later change reaches
            before, self._workers_saw = self._workers_saw, self._known.outline.look()
            if before not in (None, self._workers_saw):
                self._fetcher.close()
                self._fetcher = self._new_fetcher()
        if self._drawn is not None:
            (items, after), self._drawn = self._drawn, None
            self.attributes.restore(after)
            self._set_epoch(self._at.epoch, self._at.order_seed, self._datasets_setters())
        else:
            self.attributes.begin_epoch()
            head, rest = self._draw(self._at.epoch, self._at.order_seed, self._setters)
            self._note_order(head)
            items = chain(head, rest)
        if self._order.is_dealt or self._context.microbatches:
            self._check_ranks_agree()
        if self._generators:  # the script, or set_epoch, may have put new ones in their place
            roots = self._loader.dataset, self._loader.collate_fn
            self._generators = Parts(self._loader).generators(*roots)
            self._fetcher.hold(self._generators, self._running_on())

        seed, share = self._context.seed, self._context.layout.share
        seed_at = seeding.derive_each(seed, "fetch", self._index, self._at.epoch, share=share)
        tasks: Iterator[tuple[object, int, tuple[int, bool]]] = (
            (indices, seed_at(after), (after, last))
            for (indices, after), last in with_last(self._order.rounds(items, offset))
        )
        if self._notes_samples:
            tasks = self._noting(tasks)
        if self._order.is_drawn_whole:  # so working ahead runs none of the user's code
            tasks = in_bursts(tasks)
        if self._context.microbatches is None:
            return self._fetcher.fetch(tasks, seed_at(0))
        return self._only_mine(tasks, seed_at(0), self._context.microbatches)

    def _only_mine(self, tasks: Iterator[Any], workers_seed: int, microbatches: int) -> Epoch:
        """All ranks' batches, with None for those that another reads."""
        team = self._context.team
        turns = cycle(number % team.size == team.rank for number in range(microbatches))
        wanted, every = tee(zip(turns, tasks, strict=False))
        mine = self._fetcher.fetch((task for is_mine, task in wanted if is_mine), workers_seed)
        return (next(mine) if is_mine else (None, task[2]) for is_mine, task in every)

    def _new_fetcher(self) -> Fetcher:
        loader = self._loader
        # Persistent workers hold copies of the dataset that set_epoch would never reach.
        stale = any(map(self._parts.epoch_setters, (loader.dataset, loader.collate_fn)))
        persistent = loader.persistent_workers and not stale
        fetcher = Fetcher(loader, self._salt, persistent=persistent, device=self._context.device)
        fetcher.hold(self._generators, self._running_on())
        return fetcher

    def _held(self) -> dict[str, Generator]:
        """The dataset's untracked generators. Our reads leave them be, but an evaluation draws."""
        held = ((i, g) for i, g in enumerate(self._generators) if not self._context.holds(g))
        return {f"{i} {type(getattr(g, 'bit_generator', g)).__name__}": g for i, g in held}

    def _running_on(self) -> list[Generator]:
        """A tracked generator needs no seeding, unless batches are read ahead or skipped."""
        is_read_ahead = self._loader.num_workers or self._order.is_private
        return (
            []
            if is_read_ahead or self._context.microbatches
            else list(filter(self._context.holds, self._generators))
        )

    def _datasets_setters(self) -> list[SetEpoch]:
        return [setter for setter in self._setters if setter not in self._sampler_setters]

    def _set_epoch(self, epoch: int, seed: int, setters: list[SetEpoch]) -> None:
        # Alike on every rank, so that a sampler that shuffles and then takes its share is right.
        seeding.reseed(seeding.derive(seed, "set_epoch", self._index, epoch))
        for set_epoch in setters:
            set_epoch(epoch)

    def _draw(
        self, epoch: int, seed: int, setters: list[SetEpoch]
    ) -> tuple[Items, Iterator[object]]:
        self._set_epoch(epoch, seed, setters)
        return self._order.draw(seeding.derive(seed, "order", self._index, epoch))

    def _note_order(self, items: Items) -> None:
        self._order_hash = fingerprint_of(items)
        if self._samplers_outline is not None:
            are_indices = set(map(type, items)) == {int}
            size = len(items) if are_indices else sum(length_of(item) or 1 for item in items)
            is_kept = size <= _LONGEST_KEPT
            self._own_order = Copy(np.array(items) if are_indices else items) if is_kept else None

    def _redraw(self) -> None:
        at = self._at
        if self._redraws and self._order.is_drawn_whole and at.epoch > at.first_epoch:
            self.attributes.go_to("first")
            for done, epoch in enumerate(range(at.first_epoch, at.epoch), 1):
                self._draw(epoch, at.order_seed, self._sampler_setters)
                self._context.replaying("the sampler's epochs", done, at.epoch - at.first_epoch)

    def _draw_again(self, expected: str | None, stored: StateDict | None) -> bool:
        """The order of the epoch under way. False if it has become another."""
        self.attributes.resume_epoch()

        def draw(seed: int) -> tuple[Items, Iterator[object]]:
            self.attributes.start_over()
            return self._draw(self._at.epoch, seed, self._setters)

        head, rest = draw(self._at.order_seed)
        if stored and fingerprint_of(head) != expected:
            items = Copy.unpack(stored).into(None)
            head = items.tolist() if isinstance(items, np.ndarray) else items
        self._note_order(head)
        after = self.attributes.snapshot()
        is_same = expected in (None, self._order_hash)
        if not is_same and fingerprint_of(draw(self._at.order_seed)[0]) != self._order_hash:
            console.warn(
                "The sampler never gives the same order twice, so the rest of this epoch may "
                "repeat or miss samples. Let it draw from the global generators, or from its own."
            )
            is_same = True
        for seed, offsets in self._at.new_seeds:
            head = reordered(head, draw(seed)[0], offsets[self._index], seed)
        self._drawn = chain(head, rest), after
        return is_same

    def _check_ranks_agree(self) -> None:
        view = self.facts, self._order_hash, self._known and self._known.split
        if any(other != view for other in self._context.team.exchange(view)):
            raise UsageError(
                "The ranks' loaders differ in their order or length, or in their Subset, so "
                "their batches cannot be dealt out. If each rank already has its own share, "
                "pass sharded=True to run.steps. Otherwise build the loader, and seed its "
                "generator and any split, alike on all."
            )
