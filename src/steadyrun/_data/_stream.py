"""Data that can only be read from the start, and resumes by replay or by its own state."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count, islice
from typing import Any

from steadyrun import console, seeding
from steadyrun._data import _libraries
from steadyrun._data._attributes import has_state
from steadyrun._data._copies import Copy
from steadyrun._data._edits import Edits
from steadyrun._data._order import with_last
from steadyrun._data._outline import Outline, split_of
from steadyrun._data._parts import Parts, is_live
from steadyrun._data._source import Context, Drawn, Epoch, Position, length_of
from steadyrun._data._stream_parts import (
    attributes_within,
    batches_of,
    has_distributed_sampler,
    iterates_as_torch_does,
    seed_workers_generators,
    tracked_part,
)
from steadyrun._data._summary import Summary, differing, is_other, summary
from steadyrun._nested import StateDict

_PASS = ("_asked", "_redo", "_states", "_marks", "_catch_up_to", "_unlike")


class Stream:
    """It is read one batch ahead, which is how an epoch's last batch is known."""

    may_be_uneven = may_be_identical = can_catch_up = True

    def __init__(self, parts: Parts, index: int, context: Context, at: Position) -> None:
        self._parts, self._index, self._context, self._at = parts, index, context, at
        loader = parts.named()[0]
        self._loader: Iterable[object] = loader
        self._setters, self._all = parts.epoch_setters(), parts.within()
        self._prepared = list(filter(_libraries.is_prepared, parts.readers()))
        self._tracked = tracked_part(parts, context)
        self._skips = self._tracked is not None and not any(
            map(_libraries.has_shuffle_buffer, parts.readers())
        )
        self.attributes = attributes_within(parts)
        self._outline: Outline | None = None
        self._split = split_of(parts)
        self._renews_workers = self._shows_ends = True  # a stored run may say otherwise
        # Whether all ranks read under the same seeds. None until a first batch has decided.
        self._alike: bool | None = False if has_distributed_sampler(parts) else None

        # The pass that is under way, or else the last. Batches are numbered from 1.
        self._epoch, self._seed = at.epoch, at.order_seed
        self._asked = 0  # how many batches were asked for, even if the last did not come
        self._redo = 0  # from which batch on to ask again, to leave a tracked stream as it was
        self._states: dict[int, object] = {}  # a tracked stream's, just before a batch was read
        self._edits = Edits(self.attributes, context.holds)
        self._marks: dict[int, Summary] = {}  # of the batches 1, 2, 4, 8 and so on
        self._reads: Iterator[tuple[object, int]] = iter(())
        self._ahead: deque[tuple[object, int]] = deque()
        self._catch_up_to, self._must_redo = 0, False
        self.replays = False
        self._unlike: tuple[int, Summary] | None = None  # a replayed batch, unlike its mark

        workers = getattr(loader, "num_workers", 0)
        length = length_of(getattr(loader, "dataset", loader))
        self.facts = {"dataset_length": length, "batch_size": getattr(loader, "batch_size", None)}
        self.layout = (
            f"a stream with batch_size={self.facts['batch_size']} and num_workers={workers} "
            f"on {context.ranks} rank(s)"
        )

    def batches_after(self, offset: int) -> int | None:
        length = length_of(self._loader)
        return None if length is None else max(length - offset, 0)

    def note_samples(self) -> None:
        """The offset says it all."""

    def drawn(self, offset: int, count: int) -> list[Drawn]:
        return [Drawn(self._loader, number + 1) for number in range(offset - count, offset)]

    def commit(self, offset: int, last: bool) -> None:
        for prepared in self._prepared if self._shows_ends else ():
            _libraries.show_step(prepared, last)
        if self._states:
            self._states = {n: s for n, s in self._states.items() if n == 1 or n >= offset}

    def end_epoch(self) -> None:
        self._reads, self._ahead = iter(()), deque()
        self.attributes.end_epoch()

    def leave(self) -> None:
        """The loop's body has had its last batch."""
        for prepared in self._prepared:
            prepared.end()

    def close(self) -> None:
        self._reads, self._ahead = iter(()), deque()
        self.leave()

    def state(self, offset: int) -> StateDict:
        needed = {1, *range(offset + 1, self._asked + 1)} if offset else {1, self._redo}
        return {
            "attributes": self.attributes.state(),
            "outline": self._outline and self._outline.state() | {"split": self._split},
            "alike": self._alike,
            "renews_workers": self._renews_workers,
            "shows_ends": self._shows_ends,
            "pass": [self._epoch, self._seed, self._asked, self._redo],
            "states": {n: state for n, state in self._states.items() if n in needed},
            "edits": self._edits.state(),
            "marks": dict(self._marks),
        }

    def load(self, state: StateDict, offset: int) -> str | None:
        after_users_code = self._context.nested and not offset
        is_rebuilt = self.attributes.load(state["attributes"], after_users_code, self._tracked)
        self._alike, self._renews_workers = state["alike"], state["renews_workers"]
        self._shows_ends = state["shows_ends"]
        self._epoch, self._seed, self._asked, self._redo = state["pass"]
        self._states = dict(state["states"]) if self._tracked is not None else {}
        self._edits.load(state["edits"])
        self._marks = dict(state["marks"])
        self._must_redo = not offset and self._redo in self._states
        outline = self._outline = Outline(self._parts.readers(), with_files=True)
        if (then := state["outline"]) is None:
            return None
        outline.moved = set(then["moved"])
        changed = outline.since(then, after_users_code)
        is_explained = changed.by_script and after_users_code
        begins_otherwise = self._is_other(
            1 if (is_rebuilt or changed.otherwise) and not is_explained else 0
        )
        if changed.otherwise and then["split"] != self._split:
            return "its split fell otherwise"
        return "its stream begins otherwise" if begins_otherwise else None

    def _is_other(self, number: int, read: Summary | None = None) -> bool:
        """Whether a marked batch comes otherwise than it did, and the same way twice."""
        number *= number in self._marks and not is_live(self._parts.readers())
        if self._prepared:  # all ranks must read such a loader together
            number, read = min(filter(None, self._context.team.exchange(number)), default=0), None
        if not number:
            return False
        read, mark = read or self._read_again(number), self._marks.get(number, [])
        is_unlike = read is not None and bool(differing(mark, read))
        again = self._read_again(number) if is_unlike or self._prepared else None
        return read is not None and again is not None and is_other([mark], [read], [again])

    def epoch(self, offset: int) -> Epoch:
        if self._outline is None:
            self._outline = Outline(self._parts.readers(), with_files=True)
        if offset:
            self.attributes.resume_epoch()
            self._catch_up_to = self._asked
        else:
            if self._must_redo:
                self._redo_the_end()
            self._states, self._marks = {}, {}
            self._edits.clear()
            self.attributes.begin_epoch()
        self._epoch, self._seed = self._at.epoch, self._at.order_seed
        can_skip = (self._skips or 1 not in self._states) and offset + 1 in self._states
        self.replays = not can_skip
        self._asked = offset if can_skip else 0
        self._reads = self._read(self._asked)
        if self._alike is None and self._context.layout.count > 1:
            self._reads = self._read_alike_if_shared()
        return ((batch, (n, last)) for (batch, n), last in with_last(self._taken()))

    def judge_replay(self, may_differ: bool) -> str | None:
        """How the replay showed other data, if it did."""
        (number, read), self._unlike = self._unlike or (0, None), None
        is_confirmed = may_differ or self._is_other(number, read)
        if not number:
            return None
        if is_confirmed:
            return f"batch {number} of its stream is another"
        console.warn(
            "The stream does not repeat itself, so the rest of this epoch may repeat or miss "
            "samples. Let it shuffle with the global generators; in WebDataset, use detshuffle."
        )
        return None

    def read_ahead(self) -> None:
        """As far as at the checkpoint, and before the loop's later changes come back."""
        while self._asked < self._catch_up_to and (ahead := next(self._reads, None)):
            self._ahead.append(ahead)
        self._catch_up_to = 0

    def has_newly_moved(self, state: StateDict) -> bool:
        then = state["outline"]
        return bool(then and self._outline and self._outline.has_newly_moved(then))

    def catch_up(self) -> None:
        self.attributes.go_to("now")

    def _taken(self) -> Iterator[tuple[object, int]]:
        while batch := self._ahead.popleft() if self._ahead else next(self._reads, None):
            yield batch
            del batch

    def _read_alike_if_shared(self) -> Iterator[tuple[object, int]]:
        """A stream that shuffles and then takes its share needs the same seeds on all ranks.

        One that samples at random needs different ones, and under the same gives equal batches.
        """
        before, self._alike = self.attributes.snapshot(), True
        reads = self._read(0)
        first = list(islice(reads, 1))
        firsts = self._context.layout.one_of_each(self._context.team.exchange(self._marks.get(1)))
        marks = [repr(mark) for mark in firsts if mark]
        if len(set(marks)) < len(marks):
            self._alike, self._marks = False, {}
            if not any(self._context.team.exchange(is_live(self._parts.readers()))):
                self.attributes.restore(before)
                first, reads = [], self._read(0)
        while first:
            yield first.pop()
        yield from reads

    def _read(self, offset: int) -> Iterator[tuple[object, int]]:
        """The batches after `offset`, each under its own seed and the state that it once had."""
        share, device = 0 if self._alike else self._context.layout.share, self._context.device
        seed = seeding.derive(self._seed, "stream", self._index, self._epoch, share)
        seeding.reseed(seed, device)
        has_workers = any(one.num_workers for one in self._parts.loaders())
        if self._renews_workers or not has_workers:
            _libraries.set_stages_epoch(self._all, self._epoch)
        if self._epoch and self._tracked is None:
            _libraries.drop_first_pass(self._all)
        for set_epoch in self._setters:
            set_epoch(self._epoch)
        batches, succeeded = self._start(seed, offset + 1), self._redo
        edits = self._edits
        is_watched = not (self._skips or has_workers) and edits.watch()
        for number in count(offset + 1):
            if is_watched:
                (edits.repeat if number <= self._catch_up_to else edits.note)(number)
            if self._tracked is not None:
                now = copy.deepcopy(self._tracked.state_dict())
                then = self._states.setdefault(number, now)
                is_repeat = self._skips and offset + 1 < number <= succeeded and then is not now
                if is_repeat and number <= self._catch_up_to and not Copy(then).matches(now):
                    batches = self._start(seed, number)  # the loop had changed it in between
            self._asked = self._redo = number
            seeding.reseed(seeding.derive(seed, number), device)
            try:
                batch = next(batches)
            except StopIteration:
                # If asking for more changed nothing, it ran out within its last, short batch.
                if self._tracked is not None and Copy(now).matches(self._tracked.state_dict()):
                    self._redo -= 1
                return
            if is_watched:
                edits.after_read()
            if not number & (number - 1):
                self._mark(number, summary(batch))
            yield batch, number
            del batch

    def _mark(self, number: int, read: Summary) -> None:
        if differing(self._marks.setdefault(number, read), read) and self._unlike is None:
            self._unlike = number, read

    def _read_again(self, number: int) -> Summary | None:
        """A batch of the stored pass, from a pass of its own that leaves no trace."""
        if self._tracked is not None and 1 not in self._states:
            return None
        own = {name: copy.copy(vars(self)[name]) for name in _PASS}
        with ExitStack() as undo, suppress(Exception), seeding.preserved(self._context.device):
            undo.callback(vars(self).update, own)
            undo.callback(self.attributes.restore, self.attributes.snapshot())
            self.attributes.start_over()
            self._catch_up_to = 0 if self._skips else self._asked
            for batch, _ in islice(self._read(0), number - 1, number):
                return summary(batch)
        return None

    def _redo_the_end(self) -> None:
        """Let a tracked stream run out as it did then: once, though its state may not show it."""
        live = self.attributes.snapshot(lambda value: type(value) is not int)
        self._must_redo, reads = False, self._asked - self._redo + 1
        deque(islice(self._read(self._redo - 1), reads), 0)
        self.attributes.go_to("now")
        self.attributes.restore(live)  # the code between the epochs may have changed its weights

    def _start(self, seed: int, number: int) -> Iterator[Any]:
        """Workers are never kept: they take their seeds and the epoch only as they start."""
        loader: Any = self._loader
        if number in self._states:
            self._tracked.load_state_dict(copy.deepcopy(self._states[number]))
        kept = [one for one in self._parts.loaders() if one.persistent_workers]
        if iterates_as_torch_does(loader):
            # Kept workers would have gone on drawing, where new ones start from the same state.
            is_later = kept and self._renews_workers and self._epoch > self._at.first_epoch
            advance = partial(seed_workers_generators, self._epoch) if is_later else None
            return batches_of(loader, seed, advance)
        for one in kept:
            if self._renews_workers and not has_state(one) and "persistent_workers" in vars(one):
                vars(one).update(persistent_workers=False, _iterator=None)
        return iter(self._loader)
