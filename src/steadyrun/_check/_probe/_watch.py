"""Record each step of a run, and hold still where the check wants to kill it."""

from __future__ import annotations

import math
import time
from itertools import count
from pathlib import Path

from torch.utils.data import DataLoader, IterableDataset

from steadyrun._check._orders import Digests, Orders
from steadyrun._check._probe import _joined, _variables
from steadyrun._check._probe._digests import by_key
from steadyrun._check._probe._rehearsal import Rehearsal, is_breaking
from steadyrun._nested import StateDict
from steadyrun._session import Loop, Options

_FEWEST_STEPS = 4  # however slow they are: two kills need that many
_ENOUGH_STEPS = 100
_MOST_STEPS = 2000  # in the hope of reaching an epoch's end
_PAST_EPOCH = 10
_MOST_PHASES = 4

_stand_ins: dict[Path, Path] = {}  # the scratch folder for each that the script has asked for
_runs = count(1)


class Probe(Rehearsal[Orders]):
    def __init__(self) -> None:
        super().__init__(Orders.received())
        self._is_recording: bool | None = None  # an earlier Run is let pass
        self._origin: int | None = None  # the step that this start went on from
        self._batch: Digests = {}
        self._is_cut = False
        # Of the present loop:
        self._began, self._timed_from = 0, 0.0
        self._first_epoch_end: int | None = None
        self._names: dict[str, str] = {}  # the variables that held tracked objects at first

    def redirect(self, options: Options) -> Options:
        orders = self._orders
        scratch = orders.scratch_for(next(iter(_stand_ins), options.dir))
        folder = _stand_ins.setdefault(options.dir, scratch / orders.story / str(len(_stand_ins)))
        orders.tell("open", asked=str(options.dir), scratch=str(scratch))
        parent = options.fork_from
        for real, stand_in in _stand_ins.items():  # a second Run may fork from the first
            if parent is not None and parent.is_relative_to(real) and real != options.dir:
                parent = stand_in / parent.relative_to(real)
        return self._kept_apart(options, dir=folder, fork_from=parent)

    def iterating(self) -> None:
        session, loop = self.session, self.session.loop
        if self._is_recording is None:
            self._is_recording = next(_runs) == self._orders.loop
        if not self._is_recording or loop is None or session.resume is None:
            return
        if loop is not self._loop:
            self._follow(loop)
            self._began, self._first_epoch_end = loop.step, None
            self._names = _variables.names_of(session.registry.objects())
        awaits_restore = loop.is_nested and loop.epoch_steps and not (loop.has_pass or loop.is_over)
        if self._origin is None and not awaits_restore and not session.resume.is_past(loop.number):
            self._origin, device = session.step, session.attempt.device.type
            self._tell("start", ranks=session.team.size, device=device, **self._state())

    def step_began(self) -> None:
        if self._loop is not None and self._loop.current is not None:
            self._has_loader |= self._loop.feed is not None
            payload = self._loop.current.payload  # now, since the script may change it in place
            if self._orders.joined:
                are = self._loop.microbatches is not None
                self._batch = _joined.batches(payload, self.session.team, are_microbatches=are)
            else:
                self._batch = by_key(payload)

    def step_ending(self) -> None:
        session, loop = self.session, self._loop
        if loop is None or loop.current is None:
            return self._tell("alive")
        if (first := session.rollbacks.first_asked_for()) is not None:
            self._record(loop)  # the steps that follow would replace ones that are recorded
            session.checkpoints.join()
            self._halt("rollback", first_skipped=first)
        has_seen_enough = self._has_seen_enough(loop)
        may_cut = (
            self._is_followed and self._orders.steps is None and loop.number + 1 < _MOST_PHASES
        )
        if (has_seen_enough and may_cut) or session.step in self._orders.finish_at:
            session.wishes.finish = self._is_cut = True
        in_pass = loop.is_nested and not loop.current.epoch_end
        if in_pass and (all(session.team.exchange(session.wishes.finish)) or session.is_last_step):
            return None  # the code after the inner loop is yet to come
        self._record(loop)
        session.wishes.save |= session.step == self._orders.save_at
        if (has_seen_enough and not may_cut) or session.step >= (self._orders.halt_at or math.inf):
            session.checkpoints.wait(last=True)
            session.history.flush()  # rows past the checkpoint, which the resume must drop
            self._halt("bound")

    def _record(self, loop: Loop) -> None:
        session = self.session
        logged = session.history.pending.values.get(session.step, {})
        if self._orders.joined:
            metric = _joined.metrics(logged, session.team)
        else:
            metric = {key: by_key(got[0] if len(got) == 1 else got) for key, got in logged.items()}
        epoch_end = self._has_loader and loop.current is not None and loop.current.epoch_end
        self._tell(
            "step",
            phase=loop.number,
            cut=self._is_cut,
            microbatches=loop.microbatches,
            epoch_end=epoch_end,
            batch={"batch": self._batch},
            metric=metric,
            rebound=_variables.rebound(self._names, session.registry.objects()),
            **self._state(),
        )
        self._batch, self._is_cut = {}, False
        if epoch_end and self._first_epoch_end is None:
            self._first_epoch_end = session.step

    def _state(self) -> StateDict:
        registry = self.session.registry
        objects = registry.objects()
        # A stream's state runs ahead of the loop, and its batches speak for it.
        names = [
            n for n, obj in objects.items() if not isinstance(obj, (IterableDataset, DataLoader))
        ]
        with registry.captured(names) as states:
            if self._orders.joined:
                tracked = _joined.tracked(states, self.session.team)
            else:
                tracked = {name: by_key(state) for name, state in states.items()}
        # A rank's variables hold its own batches, which depend on the process count.
        found = {} if self._orders.joined else _variables.untracked(list(objects.values()))
        return {
            "tracked": tracked,
            "untracked": {name: variable.digests for name, variable in found.items()},
            "kinds": {
                "tracked": registry.kinds(),
                "untracked": {name: variable.kind for name, variable in found.items()},
            },
        }

    def _has_seen_enough(self, loop: Loop) -> bool:
        """Of this phase, for the start that finds out how far to go."""
        orders, done, end = self._orders, loop.step - self._began, self._first_epoch_end
        if orders.halt_at is not None:
            return False
        if done == 1:  # that one may have compiled, and says little about the rest
            self._timed_from = time.monotonic()
        if orders.steps is not None:
            if loop.step - (self._origin or 0) >= orders.steps:
                return True
        elif done >= _ENOUGH_STEPS:
            is_past_an_epoch = loop.feed is None or (end and loop.step >= end + _PAST_EPOCH)
            if is_past_an_epoch or done >= _MOST_STEPS:
                return True
        late = orders.seconds is not None and time.monotonic() - self._timed_from >= orders.seconds
        return any(self.session.team.exchange(late)) and done >= _FEWEST_STEPS

    def left_early(self) -> None:
        self._was_left = True
        if self._loop is not None and is_breaking():
            if self._loop.current is not None:
                self._record(self._loop)
            self._halt_after_the_last_loop("break")
