"""The temporary folder in which a loader worker keeps its socket, and leaves it if it is killed."""

from __future__ import annotations

import multiprocessing.util
import os
import shutil
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path


def claim() -> None:
    """In a worker: make its folder, lock it for as long as the worker lives, and mark it."""
    if getattr(multiprocessing.current_process(), "_config", {}).get("tempdir"):
        return  # it shares its parent's
    with suppress(OSError):
        folder = Path(multiprocessing.util.get_temp_dir())
        _lock(os.open(folder, os.O_RDONLY))
        (folder / _mark()).touch()


def sweep() -> None:
    """Delete the folders that are marked and no longer locked."""
    with suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob("pymp-*"):
            with suppress(OSError):  # its worker lives, or it is another user's
                if (folder / _mark()).exists():
                    _delete_unless_locked(folder)


def _delete_unless_locked(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        _lock(descriptor)
        shutil.rmtree(folder)
    finally:
        os.close(descriptor)


def _mark() -> str:
    return f"steadyrun-{socket.gethostname()}"  # a folder's lock does not reach another host


def _lock(descriptor: int) -> None:
    if sys.platform != "win32":  # where a folder cannot even be opened
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
