"""One writer for a folder, and the heartbeat that shows it is alive. This imports no torch."""

from __future__ import annotations

import errno
import json
import os
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

from steadyrun import console
from steadyrun._folder._file_lock import locks_are_local, locks_outlive_hosts, set_lock
from steadyrun._folder._process import is_alive, process_identity
from steadyrun.errors import LockedError

LOCK = ".lock"
HEARTBEAT = 1.0  # seconds between touches of the lock file
SILENCE = 90.0  # after this long without one, its owner counts as dead; NFS caches times for 60 s
_DOUBT = 5  # beats to listen for if the kernel's lock was free, in case other hosts do not see it

_held: dict[str, Lock] = {}


class Lock:
    """The kernel's lock on a file, which dies with its process.

    The file also names its owner, who keeps touching it. That keeps a second writer out where the
    file system has no locks, or keeps them to one host, and tells a dead host's lock from a live
    one's.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._key = os.path.realpath(folder)
        self._path = Path(self._key, LOCK)
        self._owner = process_identity() | {"folder": self._key, "token": uuid.uuid4().hex}
        self._released = threading.Event()
        self._beating = threading.Lock()
        self._leaving = False
        self.known_lost = False  # `lost` as of the last heartbeat, which costs nothing to read
        self._fd = -1

        other = _held.get(self._key)
        if other is not None and other._leaving:
            console.get_logger().info("Waiting for the interrupted save in %s to end.", folder)
            other._released.wait()
        if _held.setdefault(self._key, self) is not self:
            raise self._refusal(self._owner)
        try:
            self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            self._claim()
        except BaseException:
            self._close()
            raise
        threading.Thread(target=self._beat, name="steadyrun-heartbeat", daemon=True).start()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.release()

    @property
    def lost(self) -> bool:
        """Whether another process has taken the folder. Each call asks the file system."""
        if not self.known_lost and not self._released.is_set():
            with suppress(OSError):  # a deleted file has no owner, and a bad disk says nothing
                self.known_lost = self._read_owner() != self._owner
        return self.known_lost

    def release(self, after: threading.Thread | None = None) -> None:
        """Give the folder up; if a thread is still writing to it, as soon as that has ended."""
        if _held.get(self._key) is not self:  # in a forked child, or for a second time
            return
        # Not `is_alive` or `join`: before Python 3.13, Ctrl-C in a join marks the thread as ended.
        if after in threading.enumerate():
            self._leaving = True
            threading.Thread(target=self._release_after, args=(after,), daemon=True).start()
            return
        with self._beating:
            if not self.lost:
                with suppress(OSError):
                    os.ftruncate(self._fd, 0)  # the file stays: deleting it would race with a taker
            self._close()

    def _release_after(self, thread: threading.Thread) -> None:
        while thread in threading.enumerate():
            time.sleep(0.01)
        self.release()

    def _close(self) -> None:
        if self._fd >= 0:
            with suppress(OSError):
                set_lock(self._fd, held=False)  # a child that is just being started shares it
            with suppress(OSError):
                os.close(self._fd)
        del _held[self._key]
        self._released.set()

    def _claim(self) -> None:
        try:
            locked = self._try_lock()
        except BlockingIOError:
            locked = self._outwait_holder()
        reaches = locked and not locks_are_local(self._key)
        if (owner := self._read_owner()) and self._is_at_work(owner, reaches):
            raise self._refusal(owner)
        os.ftruncate(self._fd, 0)
        os.write(self._fd, json.dumps(self._owner).encode())
        os.fsync(self._fd)  # only then do other hosts see it
        if not reaches:
            time.sleep(0.2)  # of two that started together, the later writer wins
        if self.lost:
            raise self._refusal(self._read_owner())

    def _try_lock(self) -> bool:
        """Whether the lock was taken. False means that this file system has none."""
        try:
            set_lock(self._fd, held=True)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise BlockingIOError from None
            console.get_logger().warning(
                "%s cannot be locked (%s), so only its heartbeat keeps a second writer out.",
                self._folder,
                error.strerror,
            )
            return False
        return True

    def _outwait_holder(self) -> bool:
        """A dead host's lock stays until its lease ends, and for good where there are none."""
        is_stuck = locks_outlive_hosts(self._key)
        last, owner = self._last_beat(), self._read_owner()
        is_elsewhere = bool(owner) and is_alive(owner) is None
        has_just_beaten = abs(time.time() - last) < 2 * HEARTBEAT
        if has_just_beaten or is_alive(owner) or not (is_stuck or is_elsewhere):
            raise self._refusal(owner)
        console.get_logger().info("Waiting to see whether the lock's holder is still alive.")
        deadline = time.monotonic() + SILENCE  # by our own clock alone, since the lock is held
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT / 2)
            with suppress(BlockingIOError):
                return self._try_lock()
            if self._last_beat() != last:
                break
        if not (is_stuck and self._replace_file(last)):
            raise self._refusal(self._read_owner())
        return True

    def _replace_file(self, last_beat: float) -> bool:
        """Leave the stuck lock on the old file. The new file's own lock picks one of many heirs."""
        heir = self._path.with_name(f"{LOCK}.next")
        old, self._fd = self._fd, os.open(heir, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._try_lock()
            if self._last_beat() != last_beat:  # its owner woke, or another heir was quicker
                heir.unlink(missing_ok=True)
                return False
            heir.replace(self._path)
        except BlockingIOError:
            return False
        finally:
            os.close(old)
        return True

    def _is_at_work(self, owner: dict[str, object], locks_reach: bool) -> bool:
        # Another path means a copy of a live run's folder, or a host that mounts it elsewhere.
        is_ours = owner.get("folder") == self._key
        if (alive := is_alive(owner)) is not None:
            return alive and is_ours and owner["pid"] != os.getpid()
        last = self._last_beat()
        left = min(last - time.time(), 0) + SILENCE
        if locks_reach or not is_ours:
            left = min(left, _DOUBT * HEARTBEAT)
        if left > 0:
            console.get_logger().info("Waiting to see whether the last writer is still alive.")
        deadline = time.monotonic() + left
        while time.monotonic() < deadline and self._last_beat() == last:
            time.sleep(HEARTBEAT / 10)
        # A touch may also be its last: it empties the file as it leaves.
        return self._last_beat() != last and bool(self._read_owner())

    # Both open the file anew, which is what makes NFS look past its cache.
    def _last_beat(self) -> float:
        with open(self._path, "rb") as stream:
            return os.fstat(stream.fileno()).st_mtime

    def _read_owner(self) -> dict[str, object]:
        with suppress(ValueError, TypeError):
            return dict(json.loads(self._path.read_bytes()))
        return {}

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT):
            with self._beating, suppress(OSError):
                if not self._released.is_set() and not self.lost:
                    os.utime(self._path)

    def _refusal(self, owner: dict[str, object]) -> LockedError:
        who = f"process {owner.get('pid')} on {owner.get('host')}" if owner else "another process"
        return LockedError(
            f"{self._folder} is locked: it is in use by {who}, which is still running. "
            "Wait for that to end, stop it, or give this run another folder."
        )


def _forget_in_child() -> None:
    """A loader's worker that outlives a killed run must not keep its lock."""
    while _held:
        with suppress(OSError):
            os.close(_held.popitem()[1]._fd)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
