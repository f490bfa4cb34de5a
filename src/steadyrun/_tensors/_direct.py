"""Writing a file past the page cache.

Filling the cache costs the kernel several times the work of a copy, on cores that training needs,
and pushes the dataset out. A checkpoint is synced at once and seldom read, so it gains nothing.
But the disk is kept less busy, so a save that somebody waits for goes through the cache.
"""

from __future__ import annotations

import errno
import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from io import FileIO
from pathlib import Path

import numpy as np

_CHUNK = 4 * 2**20  # a multiple of any block size, which the processor's cache still holds
_LARGE = 2**17  # bytes; for less, giving up the GIL costs more than the copy


def write_past_the_cache(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    """Make a new file of `parts`, and sync it."""
    chunk, used = memoryview(mmap.mmap(-1, _CHUNK, access=mmap.ACCESS_COPY)), 0  # page-aligned
    with open(path, "xb", buffering=0) as stream:
        _set_direct(stream, True)
        for part in (memoryview(one) for one in parts):
            while part:
                size = min(len(part), _CHUNK - used)
                _copy(part[:size], chunk[used : used + size])
                part, used = part[size:], (used + size) % _CHUNK
                if not used:
                    _write(stream, chunk)
        _set_direct(stream, False)  # the rest is no whole number of blocks
        _write(stream, chunk[:used])
        os.fsync(stream.fileno())


def _copy(source: memoryview, target: memoryview) -> None:
    if len(source) < _LARGE:
        target[:] = source
    else:
        np.copyto(np.asarray(target), np.asarray(source))


def _write(stream: FileIO, data: memoryview) -> None:
    try:
        data = data[stream.write(data) :]
    except OSError as error:
        if error.errno != errno.EINVAL:  # this file system took the flag, but not the write
            raise
    while data:
        _set_direct(stream, False)
        data = data[stream.write(data) :]


def _set_direct(stream: FileIO, is_on: bool) -> None:
    if hasattr(os, "O_DIRECT"):
        import fcntl

        with suppress(OSError):  # not every file system has it
            fcntl.fcntl(stream, fcntl.F_SETFL, os.O_DIRECT * is_on)
