"""One writer for a folder, and the heartbeat that shows it is alive. This imports no torch."""

from __future__ import annotations

import errno
import json
import os
import sys
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from steadyrun import console
from steadyrun._folder import _process
from steadyrun._folder._process import process_identity
from steadyrun.errors import LockedError

LOCK = ".lock"
HEARTBEAT = 10.0  # seconds between touches of the lock file
SILENCE = 90.0  # after this long without one, its owner counts as dead; NFS caches times for 60 s

# The kernel's locks do not tell a process from itself.
_held: dict[tuple[int, str], Lock] = {}


class Lock:
    """A `lockf` lock, which dies with its process; orphaned loader workers would keep an `flock`.

    The file also names its owner, for messages and for file systems whose locks do not work.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._key = (os.getpid(), os.path.realpath(folder))
        self._owner = process_identity() | {"folder": self._key[1], "token": uuid.uuid4().hex}
        self._released = threading.Event()
        self._leaving = False
        self.lost = False  # another process has taken the folder: the file system let it

        other = _held.get(self._key)
        if other is not None and other._leaving:
            other._released.wait()
        if _held.setdefault(self._key, self) is not self:
            raise self._refusal(self._owner)
        try:
            self._fd = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        except BaseException:
            del _held[self._key]
            raise
        try:
            self._claim()
        except BaseException:
            self._close()
            raise
        self._beating = threading.Lock()
        threading.Thread(target=self._beat, name="steadyrun-heartbeat", daemon=True).start()

    def release(self, after: threading.Thread | None = None) -> None:
        """Give the folder up; if a thread is still writing to it, as soon as that has ended."""
        if after is not None and after.is_alive():
            self._leaving = True
            threading.Thread(target=self._release_after, args=(after,), daemon=True).start()
            return
        with self._beating:
            if not self.lost:
                with suppress(OSError):
                    os.ftruncate(self._fd, 0)  # the file stays: deleting it would race with a taker
            self._close()

    def _release_after(self, thread: threading.Thread) -> None:
        thread.join()
        self.release()

    def _close(self) -> None:
        with suppress(OSError):
            os.close(self._fd)
        del _held[self._key]
        self._released.set()

    def _claim(self) -> None:
        locked = self._try_lockf()
        owner = self._read_owner()
        # A copy of a live run's folder names an owner that is none of its business.
        if owner.get("folder") == self._key[1] and owner.get("pid") != os.getpid():
            alive = _process.is_alive(owner)
            if alive or (alive is None and not locked and self._hear_heartbeat()):
                raise self._refusal(owner)
        os.ftruncate(self._fd, 0)
        os.lseek(self._fd, 0, os.SEEK_SET)
        os.write(self._fd, json.dumps(self._owner).encode())
        if not locked:
            os.fsync(self._fd)
            time.sleep(0.2)  # of two that started together, the later writer wins
            if (owner := self._read_owner()) != self._owner:
                raise self._refusal(owner)

    def _try_lockf(self) -> bool:
        """Whether the lock was taken. False means that this file system has none."""
        if sys.platform == "win32":
            return False
        import fcntl

        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise self._refusal(self._read_owner()) from None
            console.get_logger().warning(
                "%s cannot be locked (%s), so only its heartbeat keeps a second writer out.",
                self._folder,
                error.strerror,
            )
            return False
        return True

    def _hear_heartbeat(self) -> bool:
        last = os.fstat(self._fd).st_mtime
        deadline = min(last, time.time()) + SILENCE
        if time.time() < deadline:
            console.get_logger().info("Waiting to see whether the last writer is still alive.")
        while time.time() < deadline:
            time.sleep(HEARTBEAT / 10)
            if os.fstat(self._fd).st_mtime != last:
                return True
        return False

    def _read_owner(self) -> dict[str, Any]:
        # Through our own descriptor: closing any other one on this file would drop the lock.
        os.lseek(self._fd, 0, os.SEEK_SET)
        with suppress(ValueError, TypeError):
            return dict(json.loads(os.read(self._fd, 65536)))
        return {}

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT):
            with self._beating, suppress(OSError):
                if not self._released.is_set():
                    self.lost = self.lost or self._read_owner() not in ({}, self._owner)
                    os.utime(self._folder / LOCK)

    def _refusal(self, owner: dict[str, Any]) -> LockedError:
        who = f"process {owner.get('pid')} on {owner.get('host')}" if owner else "another process"
        return LockedError(
            f"{self._folder} is locked: it is in use by {who}, which is still running. "
            "Wait for that to end, stop it, or give this run another folder."
        )
