"""What every observer does that runs a script on trial: stay apart, report, and stop in time."""

from __future__ import annotations

import dis
import faulthandler
import inspect
import os
import signal
import time
from dataclasses import replace
from typing import Any, Generic, NoReturn

from steadyrun import _torch_private
from steadyrun._check._orders import AnyOrders
from steadyrun._check._probe._lookahead import Lookahead
from steadyrun._check._probe._variables import callers
from steadyrun._folder import is_alive
from steadyrun._session import Loop, Observer, Options


class Rehearsal(Observer, Generic[AnyOrders]):
    def __init__(self, orders: AnyOrders) -> None:
        self._orders, self._lookahead = orders, Lookahead()
        self._loop: Loop | None = None  # None in a Run that is let pass
        self._has_loader = False
        self._is_followed = self._was_left = False  # the present loop
        # Where a hung script stands. Other processes ignore this signal, so all can be sent it.
        faulthandler.register(signal.SIGURG, file=2, all_threads=False)

    def _kept_apart(self, options: Options, **changes: Any) -> Options:
        """Keep a run away from its sinks, and from what watches the clock."""
        off: dict[str, Any] = {"time_limit": None, "watchdog": None, "heeds_slurm": False}
        return replace(options, log_to=[], is_rehearsal=True, **off, **changes)

    def _follow(self, loop: Loop) -> None:
        self._lookahead.stop()
        self._loop, self._was_left = loop, False
        self._is_followed = self._lookahead.sees_another_loop()

    def loop_left(self) -> None:
        if self._loop is not None and self._loop is self.session.loop and not self._was_left:
            self._halt_after_the_last_loop("finished")

    def _halt_after_the_last_loop(self, why: str) -> None:
        if not self._is_followed:
            self._halt(why)
        self._lookahead.call_at_the_end(lambda: self._halt(why))

    def closing(self, error: BaseException | None) -> None:
        """Catch a script that has left its loop unseen, as through `islice`."""
        if self._loop is not None:
            self._lookahead.stop()
            if error is None:
                self._halt("break" if self._loop.is_open else "finished")

    def _tell(self, event: str, **facts: object) -> None:
        self._die_if_abandoned()
        self._orders.tell(event, rank=self.session.team.rank, step=self.session.step, **facts)

    def _halt(self, why: str, **facts: object) -> NoReturn:
        """Never return to the script: what follows its loop may upload or overwrite a model.

        The kill comes from outside, so that no launcher or shell is left to react to it.
        """
        compiled = _torch_private.compiled_graphs() > 0
        self._tell("halt", why=why, has_loader=self._has_loader, compiled=compiled, **facts)
        while True:
            time.sleep(0.05)
            self._die_if_abandoned()

    def _die_if_abandoned(self) -> None:
        orders = self._orders
        if is_alive(orders.checker) is False or not os.path.isdir(orders.mailbox):
            os.kill(os.getpid(), signal.SIGKILL)


def is_breaking() -> bool:
    """Whether a `break` or `return` is dropping the loop's iterator, and not an exception."""
    frames = callers(inspect.currentframe())
    return any(dis.opname[f.f_code.co_code[f.f_lasti]] in ("POP_TOP", "POP_ITER") for f in frames)
