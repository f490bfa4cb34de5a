"""Running a sweep's unfinished points on this machine, a few at a time."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from steadyrun import paths
from steadyrun._folder import is_alive, process_identity
from steadyrun._sweep import _processes
from steadyrun._sweep._shares import Machine
from steadyrun._sweep._state import Note
from steadyrun._sweep._sweep import Entry, Sweep
from steadyrun._sweep._worker import BUSY, Task

_TICK = 0.02  # seconds between looks at our own workers
_PATIENCE = 0.5  # and at the points that someone else is running


class LocalRunner:
    def __init__(self, sweep: Sweep, jobs: int) -> None:
        self.sweep = sweep
        self.signal: str | None = None  # the one that stopped the sweep
        self.misspelt: Entry | None = None
        self.waiting = deque(e for e in sweep.entries if e.status not in ("finished", "running"))
        self.elsewhere = [entry for entry in sweep.entries if entry.status == "running"]
        self.ended: list[Entry] = []
        self._jobs = jobs
        self._machine = Machine(jobs)
        self._workers: dict[int, tuple[Entry, subprocess.Popen[bytes]]] = {}  # by slot
        self._impatient = False
        self._next_look = 0.0

    @property
    def running(self) -> list[Entry]:
        return [entry for entry, _ in self._workers.values()]

    @property
    def failed(self) -> bool:
        return any(entry.status == "failed" for entry in self.ended)

    @property
    def interrupted(self) -> bool:
        """Whether a point stopped for a signal or a time limit, so that a rerun gets further."""
        return any(entry.status == "stopped" and not entry.note.error for entry in self.ended)

    def run(self, on_tick: Callable[[], None]) -> None:
        """Return when each point has had one try, here or elsewhere, or after a stop signal."""
        paths.ensure_dir(self.sweep.root)
        with self._handling_signals():
            try:
                while self._step():
                    on_tick()
                    time.sleep(_TICK)
            finally:
                self._stop_workers(on_tick)

    def _step(self) -> bool:
        self._collect()
        if self.signal or self.misspelt:
            return not self.signal and bool(self._workers)
        self._look_elsewhere()
        while self.waiting and not self.signal and (slot := self._free_slot()) is not None:
            self._start(self.waiting.popleft(), slot)
        return bool(self._workers or self.elsewhere)

    def _free_slot(self) -> int | None:
        # What a killed sweep has left running on this machine still fills its GPUs.
        owners = [entry.note.sweep for entry in self.elsewhere]
        orphans = {owner["slot"] for owner in owners if is_alive(owner) is False}
        taken = {*self._workers, *orphans}
        return min(set(range(len(taken) + 1)) - taken) if len(taken) < self._jobs else None

    def _start(self, entry: Entry, slot: int) -> None:
        self.sweep.refresh(entry)
        if entry.is_settled:
            self._end(entry)
        elif entry.status == "running":
            self.elsewhere.append(entry)
        else:
            task = Task(
                str(entry.folder), self.sweep.command, entry.point.arguments, entry.failures
            )
            task.sweep = process_identity() | {"slot": slot}
            share = self._machine.share(slot)
            with share.pinned():
                worker = subprocess.Popen(
                    task.worker_command(),
                    env=os.environ | share.variables,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                )
            self._workers[slot] = entry, worker
            entry.note = Note("running", entry.note.failures)

    def _collect(self) -> None:
        for slot, (entry, worker) in list(self._workers.items()):
            if worker.poll() is None:
                continue
            del self._workers[slot]
            said = worker.communicate()[1].decode(errors="replace").strip().rpartition("\n")[2]
            self.sweep.refresh(entry)
            if worker.returncode == BUSY or (worker.returncode and entry.status == "running"):
                self.elsewhere.append(entry)
                continue
            if worker.returncode and not self.signal:  # it could not even write that down
                error = said or f"Its worker ended with status {worker.returncode}."
                entry.note = Note("failed", entry.failures + 1, error)
            self._end(entry)

    def _end(self, entry: Entry) -> None:
        self.ended.append(entry)
        if entry.status == "failed" and entry.note.unknown_key:
            self.misspelt = self.misspelt or entry

    def _look_elsewhere(self) -> None:
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _PATIENCE
        for entry in list(self.elsewhere):
            self.sweep.refresh(entry)
            if entry.status != "running":
                self.elsewhere.remove(entry)
                if entry.is_settled:
                    self._end(entry)
                else:
                    self.waiting.appendleft(entry)

    def _stop_workers(self, on_tick: Callable[[], None]) -> None:
        for _, worker in self._workers.values():
            worker.terminate()
        while self._workers:
            if self._impatient:
                for _, worker in self._workers.values():
                    _processes.kill(worker.pid)
                    worker.wait()
            self._collect()
            on_tick()
            time.sleep(_TICK)

    @contextmanager
    def _handling_signals(self) -> Iterator[None]:
        numbers = _processes.stop_signals()
        if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            numbers.append(signal.SIGHUP)
        before = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, frame: object) -> None:
        # A scheduler may well send SIGTERM twice, but a second Ctrl-C is meant.
        self._impatient |= self.signal is not None and number == signal.SIGINT
        self.signal = self.signal or signal.Signals(number).name
