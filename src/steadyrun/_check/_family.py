"""A command with all that it starts: launchers, ranks and loader workers."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from subprocess import DEVNULL, STDOUT, Popen
from typing import BinaryIO

import psutil

_DYING = 60.0  # seconds; a process with much device memory takes its time


class Family:
    """torchrun gives each rank a session of its own, so no one process group holds them all."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        output: BinaryIO,
        *,
        reads: bool = False,
    ) -> None:
        self._root = Popen(
            command,
            env=env,
            stdin=None if reads else DEVNULL,
            stdout=output,
            stderr=STDOUT,
            start_new_session=True,  # Ctrl-C is for the check, and must not make the script save
        )
        self._members = {psutil.Process(self._root.pid)}

    @property
    def status(self) -> int | None:
        """The command's exit status, or None while it runs."""
        return self._root.poll()

    def look(self) -> bool:
        """Note who belongs, while their parents still live, and say whether any are new."""
        found: set[psutil.Process] = set()
        for member in sorted(self._members, key=lambda member: member.pid):
            with suppress(psutil.Error):
                if member not in found:
                    found.update(member.children(recursive=True))
        new = found - self._members
        self._members = set(filter(_lives, self._members | new))
        return any(map(_lives, new))

    def send(self, number: int) -> None:
        for member in self._members:
            with suppress(psutil.Error):  # psutil refuses an id that has passed to another process
                member.send_signal(number)

    def kill(self) -> None:
        """SIGKILL to all. They are frozen first, so that none can restart another or run on."""
        held = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        try:
            self.send(signal.SIGSTOP)
            while self.look():
                self.send(signal.SIGSTOP)
            self.send(signal.SIGKILL)
            with suppress(OSError):
                os.killpg(self._root.pid, signal.SIGKILL)  # those orphaned between two looks
            self._root.wait()
            deadline = time.monotonic() + _DYING
            while any(map(_lives, self._members)) and time.monotonic() < deadline:
                time.sleep(0.01)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, held)


def _lives(process: psutil.Process) -> bool:
    try:
        # A process shows as a zombie once its first thread has ended, with its locks still held.
        ended = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return bool(process.is_running() and not ended)
    except psutil.Error:
        return False
