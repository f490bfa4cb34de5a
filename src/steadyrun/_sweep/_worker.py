"""The small process that claims one point, runs its command, and notes how that ended.

It outlives a sweep that is killed, so the claim holds and the outcome is still written down.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from steadyrun import paths
from steadyrun._folder import Lock, clean_text, process_identity
from steadyrun._secrets import hide_command
from steadyrun._sweep import _processes, _state, _verdict
from steadyrun._sweep._state import CLAIM, OUTPUT, Note
from steadyrun.config import SWEPT_VARIABLE
from steadyrun.errors import LockedError

BUSY = 3  # the exit status when someone else has the point


@dataclass
class Task:
    folder: str
    command: list[str]
    arguments: list[str]
    failures: int  # when the sweep began
    launcher: list[str] = field(default_factory=list)
    sweep: dict[str, Any] = field(default_factory=dict)

    def worker_command(self) -> list[str]:
        return [sys.executable, "-m", "steadyrun._sweep._worker", json.dumps(asdict(self))]


class Worker:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.folder = Path(task.folder)
        self.signalled = False
        hide_command([*task.command, *task.arguments])  # to know them in the command's output
        self._child: subprocess.Popen[bytes] | None = None
        for number in _processes.stop_signals():
            signal.signal(number, self._stop)
        if sys.platform != "win32":
            # The command inherits this, and so lives to save when the sweep's terminal closes.
            signal.signal(signal.SIGHUP, signal.SIG_IGN)

    def attend(self) -> _verdict.Verdict | None:
        """Run the point, unless it is settled. Raises LockedError if someone else has it."""
        if _state.is_settled(_state.look(self.folder, self.task.command), self.task.failures):
            return None
        with Lock(paths.ensure_dir(self.folder / CLAIM)):
            found = _state.look(self.folder, self.task.command, claimed=True)
            if found.status == "running":  # started by hand, or its worker was killed
                raise LockedError(f"{self.folder} is in use by a process that is still running.")
            return None if _state.is_settled(found, self.task.failures) else self._run(found)

    def _run(self, found: Note) -> _verdict.Verdict:
        task, folder = self.task, self.folder
        note = Note("running", found.failures, command=task.command, sweep=task.sweep)
        note.processes.append(process_identity())
        note.write(folder)
        before = _state.mark(folder)
        with open(folder / OUTPUT, "ab") as output:
            start = output.tell()
            try:
                self._child = self._start(output.fileno())
            except OSError as error:
                verdict = _verdict.Verdict("failed", f"The command could not be started: {error}")
            else:
                note.processes.append(process_identity(self._child.pid))
                with suppress(OSError):  # a full disk must not leave the command unattended
                    note.write(folder)
                code = self._wait(self._child)
                verdict = _verdict.judge(folder, code, before, start, self.signalled)
        note.status, note.error, note.unknown_key = verdict[:3]
        note.failures += verdict.status == "failed"
        note.run = _state.mark(folder)
        note.write(folder)
        clean_text(folder / OUTPUT)
        return verdict

    def _start(self, output: int) -> subprocess.Popen[bytes]:
        task = self.task
        variables = {
            "STEADYRUN_DIR": task.folder,
            "STEADYRUN_SWEEP_POINT": self.folder.name,  # its place beneath the script's mirror
            SWEPT_VARIABLE: "\n".join(task.arguments),
            "STEADYRUN_NO_REQUEUE": "1",  # the job goes back only once all outcomes are noted
        }
        return subprocess.Popen(
            [*task.launcher, *task.command, *task.arguments],
            env={"PYTHONUNBUFFERED": "1", **os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )

    def _wait(self, child: subprocess.Popen[bytes]) -> int:
        if self.signalled:  # while it was being started
            _processes.ask_to_stop(child.pid)
        code = child.wait()
        # A wrapping shell dies of the signal at once, while the script that it started saves.
        while self.signalled and (run := _state.mark(self.folder)) and run[0] == "running":
            time.sleep(0.1)
        return code

    def _stop(self, number: int, frame: object) -> None:
        self.signalled = True
        # Ctrl-C reaches the command by itself, and the sweep follows it with SIGTERM.
        if number != signal.SIGINT and self._child and self._child.returncode is None:
            _processes.ask_to_stop(self._child.pid)


if __name__ == "__main__":
    try:
        Worker(Task(**json.loads(sys.argv[1]))).attend()
    except LockedError:
        sys.exit(BUSY)
