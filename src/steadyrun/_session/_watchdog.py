"""Ends a process in which no step finishes, with every thread's stack."""

from __future__ import annotations

import math
import time

from steadyrun import timing
from steadyrun._session._observer import Observer
from steadyrun.timing import Deadline

_SLACK = 0.1  # arming starts a thread, so it is done this often, as a share of the patience


class Watchdog(Observer):
    _deadline: Deadline | None = None
    _next_arming = -math.inf

    def feed(self) -> None:
        patience = self.session.options.watchdog
        if patience is not None and time.monotonic() >= self._next_arming:
            self.close()
            self._next_arming = time.monotonic() + _SLACK * patience
            self._deadline = timing.exit_after((1 + _SLACK) * patience, show_threads=True)

    def close(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        self._deadline, self._next_arming = None, -math.inf

    def replaying(self, what: str, done: int, total: int) -> None:
        self.feed()

    iterating = step_ending = saved = feed
    paused = close
