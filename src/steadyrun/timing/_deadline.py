"""Ending a process that hangs.

A Python thread writes the message and exits. It cannot run while C code holds the GIL, so
faulthandler's native thread stands behind it. That has one timer for the whole process, which is
kept on the earliest pending deadline.
"""

import contextlib
import faulthandler
import functools
import os
import sys
import threading
import time
from datetime import timedelta

from steadyrun.timing._durations import parse_duration

_GRACE = 1.0  # seconds that the Python thread gets before the native one acts
_STDERR = 2  # the descriptor, since a hung thread may hold the lock of `sys.stderr`

_pending: dict["Deadline", float] = {}
_lock = threading.RLock()


class Deadline:
    """A pending exit."""

    def __init__(self, seconds: float, show_threads: bool) -> None:
        self._timer = threading.Timer(seconds, _exit, (seconds, show_threads))
        self._timer.daemon = True
        with _lock:
            _pending[self] = time.monotonic() + seconds
            _arm_native_timer()
        self._timer.start()

    def cancel(self) -> None:
        """Let the process live. Safe to call twice."""
        self._timer.cancel()
        with _lock:
            if _pending.pop(self, None) is not None:
                _arm_native_timer()


def exit_after(seconds: float | str | timedelta, show_threads: bool = False) -> Deadline:
    """End the process with a message and status 1 after a duration, unless `.cancel()` is called.

    `show_threads` adds the stack of every thread at that moment. If the process is stuck in C code
    that holds the GIL, it ends a second later, and the stacks are always shown. No `finally` block
    or `atexit` handler runs. This takes over the timer of `faulthandler.dump_traceback_later`.

    >>> deadline = exit_after("10m", show_threads=True)
    >>> deadline.cancel()
    """
    _guard_forks()
    return Deadline(min(parse_duration(seconds), threading.TIMEOUT_MAX / 2), show_threads)


def _exit(seconds: float, show_threads: bool) -> None:
    try:
        os.write(_STDERR, f"Timeout: process {os.getpid()} ends after {seconds:g} s.\n".encode())
        if show_threads:
            faulthandler.dump_traceback(_STDERR, all_threads=True)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
    finally:
        os._exit(1)


def _arm_native_timer() -> None:
    if _pending:
        left = max(min(_pending.values()) - time.monotonic(), 0)
        faulthandler.dump_traceback_later(left + _GRACE, exit=True, file=_STDERR)
    else:
        faulthandler.cancel_dump_traceback_later()


@functools.cache
def _guard_forks() -> None:
    """A child forked with the native timer armed would wait for its thread for ever on exit."""

    def before() -> None:
        _lock.acquire()
        if _pending:
            faulthandler.cancel_dump_traceback_later()

    def in_parent() -> None:
        if _pending:
            _arm_native_timer()
        _lock.release()

    def in_child() -> None:
        global _lock
        _pending.clear()
        _lock = threading.RLock()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)
