"""Stop signals. A handler only sets a flag, and the loop acts on it between steps."""

from __future__ import annotations

import multiprocessing
import multiprocessing.util
import os
import signal
import threading
from contextlib import suppress
from types import FrameType
from typing import Any

from steadyrun._data import STOP_SIGNALS, shield

INTERRUPT = "SIGINT"
TIME_LIMIT = "time limit"
REASONS = (INTERRUPT, "SIGTERM", "SIGUSR1", "SIGUSR2", TIME_LIMIT)  # the first one present counts


class Signals:
    def __init__(self, *, announce: bool) -> None:
        self.received: str | None = None
        self.in_loop = False  # elsewhere there is nothing to save, so Ctrl-C acts at once
        self.was_repeated = False  # a second Ctrl-C, which wants no save
        self._announce = announce
        self._before: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            self._before = {n: signal.signal(n, self._handle) for n in STOP_SIGNALS}
        multiprocessing.util.register_after_fork(self, Signals._in_child)

    def close(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._before = {}

    def _handle(self, number: int, frame: FrameType | None) -> None:
        name = signal.Signals(number).name
        if name != INTERRUPT:
            self.received = self.received or name
            return
        if self.received == INTERRUPT or not self.in_loop:
            self.was_repeated = self.in_loop
            raise KeyboardInterrupt
        self.received = INTERRUPT
        if self._announce:
            with suppress(OSError):  # not through logging, whose lock may be held right now
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to quit without.\n")

    def _in_child(self) -> None:
        """Shield the step's helpers, such as the workers of the user's own evaluation loader."""
        if self._before:
            if multiprocessing.current_process().daemon:
                shield()
            else:
                self.close()
