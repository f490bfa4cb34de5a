"""Ends a process in which no step finishes, with every thread's stack."""

from __future__ import annotations

import time

from steadyrun import timing
from steadyrun.timing import Deadline

_SLACK = 0.1  # arming starts a thread, so it is done this often, as a share of the patience


class Watchdog:
    def __init__(self, patience: float | None) -> None:
        self._patience = patience
        self._deadline: Deadline | None = None
        self._armed_at = -float("inf")

    def feed(self) -> None:
        if self._patience is None or time.monotonic() < self._armed_at + _SLACK * self._patience:
            return
        self.close()
        self._armed_at = time.monotonic()
        self._deadline = timing.exit_after((1 + _SLACK) * self._patience, show_threads=True)

    def close(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None
