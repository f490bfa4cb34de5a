"""Dividing this machine's GPUs and cores among the points that run at once."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from steadyrun import shell
from steadyrun.errors import CommandError

T = TypeVar("T")


class Share(NamedTuple):
    variables: dict[str, str]
    cpus: list[int]

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """A process that is started inside inherits the share's CPUs."""
        if sys.platform != "linux" or not self.cpus:
            yield
            return
        before = os.sched_getaffinity(0)
        with suppress(OSError):  # some sandboxes forbid it
            os.sched_setaffinity(0, self.cpus)
        try:
            yield
        finally:
            with suppress(OSError):
                os.sched_setaffinity(0, before)


class Machine:
    def __init__(self, jobs: int) -> None:
        self._jobs = jobs
        self._gpu_variable, self._gpus = _gpus() if jobs > 1 else ("", [])
        self._cores = _cores()

    def share(self, slot: int) -> Share:
        if self._jobs == 1:
            return Share({}, [])
        cores = self._part(self._cores, slot)
        asked = os.environ.get("OMP_NUM_THREADS", "")
        threads = min(int(asked), len(cores)) if asked.isdecimal() else len(cores)
        variables = {"OMP_NUM_THREADS": str(threads)}
        if self._gpus:
            variables[self._gpu_variable] = ",".join(self._part(self._gpus, slot))
        # Pinned to a core that is shared, two points could crowd it while another one idles.
        is_own = self._jobs <= len(self._cores)
        return Share(variables, [cpu for core in cores for cpu in core] if is_own else [])

    def _part(self, items: Sequence[T], slot: int) -> Sequence[T]:
        """All of one size, because a run's bits depend on it, and any slot may resume the run."""
        size = max(len(items) // self._jobs, 1)
        start = slot * size % len(items)
        return items[start : start + size]


def _gpus() -> tuple[str, list[str]]:
    """The variable that selects GPUs, and those that are visible now."""
    for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        if name in os.environ:
            listed = [item.strip() for item in os.environ[name].split(",") if item.strip()]
            return name, listed[: listed.index("-1")] if "-1" in listed else listed
    count = 0
    with suppress(CommandError):
        listed = shell.run(["nvidia-smi", "-L"], timeout=60).stdout.splitlines()
        count = sum(line.startswith("GPU ") for line in listed)
    return "CUDA_VISIBLE_DEVICES", [str(index) for index in range(count)]


def _cores() -> list[list[int]]:
    """The CPUs that this process may use, with the hardware threads of a core together."""
    if sys.platform != "linux":
        return [[cpu] for cpu in range(os.cpu_count() or 1)]
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        core = str(cpu)
        with suppress(OSError):
            core = Path(
                f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
            ).read_text()
        cores.setdefault(core, []).append(cpu)
    return list(cores.values())
