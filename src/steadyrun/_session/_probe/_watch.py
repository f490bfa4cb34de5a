"""Record each step of a loop, and hold still where the check wants to kill it."""

from __future__ import annotations

import dis
import faulthandler
import inspect
import os
import signal
import time
from collections.abc import Generator
from contextlib import closing
from typing import Any, NoReturn

from torch.utils.data import DataLoader, IterableDataset

from steadyrun import _torch_private
from steadyrun._folder import is_alive
from steadyrun._session._agreement import Wishes
from steadyrun._session._attempt import Attempt
from steadyrun._session._loop import Loop
from steadyrun._session._probe import _variables
from steadyrun._session._probe._digest import by_key
from steadyrun._session._probe._orders import Digests, Orders

_FEWEST_STEPS = 4  # however slow they are: two kills need that many
_ENOUGH_STEPS = 100
_MOST_STEPS = 2000  # in the hope of reaching an epoch's end
_PAST_EPOCH = 10


class Watch:
    def __init__(self, orders: Orders, attempt: Attempt, loop: Loop, wishes: Wishes) -> None:
        self._orders, self._attempt, self._loop, self._wishes = orders, attempt, loop, wishes
        self._has_loader = loop._feed is not None
        self._first_epoch_end: int | None = None
        self._timed_from = 0.0
        self.has_begun = False
        # Where a hung script stands. Other processes ignore this signal, so all can be sent it.
        faulthandler.register(signal.SIGURG, file=2, all_threads=False)

    def let_pass(self) -> Generator[Any, None, None]:
        """A loop that comes before the one to check."""
        with closing(self._loop.run()) as batches:
            for batch in batches:
                self._tell("alive")
                yield batch

    def record(self) -> Generator[Any, None, None]:
        attempt, first = self._attempt, self._attempt.step
        self.has_begun = True
        self._tell("start", ranks=attempt.team.size, device=attempt.device.type, **self._state())
        with closing(self._loop.run()) as batches:
            for batch in batches:
                seen = by_key(batch)  # now, since the script may change it in place
                try:
                    yield batch
                except GeneratorExit:
                    if _is_breaking():
                        self.halt("break")
                    raise
                self._after_step(seen, attempt.step - first)
        self.halt("finished")

    def _after_step(self, batch: Digests, done: int) -> None:
        attempt, current = self._attempt, self._loop.current
        logged = attempt.reporter.pending.values.get(attempt.step, {})
        epoch_end = self._has_loader and current is not None and current.epoch_end
        self._tell(
            "step",
            epoch_end=epoch_end,
            batch={"batch": batch},
            metric={key: by_key(got[0] if len(got) == 1 else got) for key, got in logged.items()},
            **self._state(),
        )
        if done == 1:  # that one may have compiled, and says little about the rest
            self._timed_from = time.monotonic()
        if epoch_end and self._first_epoch_end is None:
            self._first_epoch_end = done
        if attempt.step == self._orders.save_at:
            self._wishes.save = True
        if self._is_far_enough(done):
            attempt.saver.wait(last=True)
            attempt.reporter.flush()  # rows past the checkpoint, which the resume must drop
            self.halt("bound")

    def _state(self) -> dict[str, Any]:
        objects = self._attempt.registry._objects
        tracked = {}
        for name, adapter in objects.items():
            # A stream's state runs ahead of the loop, and its batches speak for it.
            if not isinstance(adapter.obj, (IterableDataset, DataLoader)):
                with adapter.held():
                    tracked[name] = by_key(adapter.get())
        found = _variables.untracked([adapter.obj for adapter in objects.values()])
        return {
            "tracked": tracked,
            "untracked": {name: variable.digests for name, variable in found.items()},
            "kinds": {
                "tracked": {name: adapter.kind for name, adapter in objects.items()},
                "untracked": {name: variable.kind for name, variable in found.items()},
            },
        }

    def _is_far_enough(self, done: int) -> bool:
        orders = self._orders
        if orders.halt_at is not None:
            return self._attempt.step >= orders.halt_at
        if orders.steps is not None:
            if done >= orders.steps:
                return True
        elif done >= _MOST_STEPS or (done >= _ENOUGH_STEPS and self._is_past_an_epoch(done)):
            return True
        late = orders.seconds is not None and time.monotonic() - self._timed_from >= orders.seconds
        return any(self._attempt.team.exchange(late)) and done >= _FEWEST_STEPS

    def _is_past_an_epoch(self, done: int) -> bool:
        if not self._has_loader:
            return True
        return self._first_epoch_end is not None and done >= self._first_epoch_end + _PAST_EPOCH

    def _tell(self, event: str, **facts: Any) -> None:
        self._die_if_abandoned()
        self._orders.tell(event, rank=self._attempt.team.rank, step=self._attempt.step, **facts)

    def halt(self, why: str) -> NoReturn:
        """Never return to the script: what follows its loop may upload or overwrite a model.

        The kill comes from outside, so that no launcher or shell is left to react to it.
        """
        compiled = _torch_private.compiled_graphs() > 0
        self._tell("halt", why=why, has_loader=self._has_loader, compiled=compiled)
        while True:
            time.sleep(0.05)
            self._die_if_abandoned()

    def _die_if_abandoned(self) -> None:
        orders = self._orders
        if is_alive(orders.checker) is False or not os.path.isdir(orders.mailbox):
            os.kill(os.getpid(), signal.SIGKILL)


def _is_breaking() -> bool:
    """Whether a `break` or `return` is dropping the loop's iterator, and not an exception."""
    frames = _variables.callers(inspect.currentframe())
    return any(dis.opname[f.f_code.co_code[f.f_lasti]] in ("POP_TOP", "POP_ITER") for f in frames)
