"""When a process started, and whether it still lives. This module imports no torch."""

from __future__ import annotations

import os
import socket
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_IMPORTED = time.monotonic()
_CLOCK_BOOTTIME = 7  # a Python that was built against old headers lacks the name


def process_identity(pid: int | None = None) -> dict[str, Any]:
    """This process, or another. The start time tells it from a later one that gets the same id."""
    pid = pid or os.getpid()
    return {"host": socket.gethostname(), "pid": pid, "pid_started": _start(pid)}


def is_alive(process: Mapping[str, Any]) -> bool | None:
    """Whether the process with this identity still runs; None if this host cannot tell."""
    if process.get("host") != socket.gethostname() or None in (
        process.get("pid"),
        process.get("pid_started"),
    ):
        return None
    return bool(_start(process["pid"]) == process["pid_started"])


def process_age() -> float:
    """Seconds since this process started, or, without Linux's /proc, since it imported this."""
    ticks = _start(os.getpid())
    if sys.platform != "linux" or ticks is None:
        return time.monotonic() - _IMPORTED
    return time.clock_gettime(_CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


def _start(pid: int) -> int | None:
    """Clock ticks from boot to a live process's start. psutil's figure moves with the clock."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] in (b"Z", b"X") else int(fields[19])
