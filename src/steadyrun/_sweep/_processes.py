"""Signalling a command together with whatever it has started.

The commands stay in the sweep's process group, so that Ctrl-Z, or killing the group, reaches them
all. So one command's descendants have to be looked up.
"""

from __future__ import annotations

import signal
from contextlib import suppress

import psutil


def stop_signals() -> list[int]:
    names = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


def ask_to_stop(pid: int) -> None:
    for member, name in _family(pid, stop_at="srun"):
        with suppress(psutil.Error):  # it has just ended
            # srun answers SIGTERM by killing its tasks, and passes SIGUSR1 on to them.
            member.send_signal(signal.SIGUSR1 if name == "srun" else signal.SIGTERM)


def kill(pid: int) -> None:
    for member, _ in _family(pid):
        with suppress(psutil.Error):
            member.kill()


def _family(pid: int, stop_at: str | None = None) -> list[tuple[psutil.Process, str]]:
    """The process and its descendants, each with its name. Parents come first."""
    family = []
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        family.append((process, name := process.name()))
        for child in process.children() if name != stop_at else ():
            family += _family(child.pid, stop_at)
    return family
