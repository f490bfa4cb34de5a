"""Signalling a command together with whatever it has started.

The commands stay in the sweep's process group, so that Ctrl-Z, or killing the group, reaches them
all. That leaves /proc as the way to find one command's descendants.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def stop_signals() -> list[int]:
    names = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


def ask_to_stop(pid: int) -> None:
    for member, name in list(_family(pid, stop_at="srun")):
        # srun answers SIGTERM by killing its tasks, and passes SIGUSR1 on to them.
        _send(member, signal.SIGUSR1 if name == "srun" else signal.SIGTERM)


def kill(pid: int) -> None:
    for member, _ in list(_family(pid)):
        _send(member, getattr(signal, "SIGKILL", signal.SIGTERM))


def _send(pid: int, number: int) -> None:
    with suppress(OSError):  # it has just ended
        os.kill(pid, number)


def _family(pid: int, stop_at: str | None = None) -> Iterator[tuple[int, str]]:
    """The id and name of the process and, on Linux, of its descendants. Parents come first."""
    names: dict[int, str] = {}
    children: dict[int, list[int]] = {}
    for entry in filter(str.isdecimal, os.listdir("/proc") if os.path.isdir("/proc") else []):
        with suppress(OSError, IndexError):
            start, _, rest = Path("/proc", entry, "stat").read_bytes().rpartition(b")")
            names[int(entry)] = os.fsdecode(start.partition(b"(")[2])
            children.setdefault(int(rest.split()[1]), []).append(int(entry))
    waiting = [pid]
    for member in waiting:
        yield member, names.get(member, "")
        if names.get(member, "") != stop_at:
            waiting += children.get(member, [])
