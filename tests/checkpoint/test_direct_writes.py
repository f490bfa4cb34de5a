"""A file that is written past the page cache holds what it was given."""

import errno
import fcntl
import io
import os
import random

import pytest

from steadyrun._tensors import _direct

CHUNK = _direct._CHUNK
PARTS = [random.Random(0).randbytes(n) for n in (72, 0, CHUNK - 72, 5, 2 * CHUNK + 1, 2**17)]


class Refusing(io.FileIO):
    """Takes the flag, and then no direct write."""

    def write(self, data):
        if fcntl.fcntl(self, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return super().write(data)


class Short(io.FileIO):
    def write(self, data):
        return super().write(data[: CHUNK // 2])


@pytest.mark.parametrize("kind", [io.FileIO, Refusing, Short])
@pytest.mark.parametrize("count", [1, 3, len(PARTS)])
def test_every_byte_arrives(tmp_path, monkeypatch, kind, count):
    monkeypatch.setattr(_direct, "open", lambda path, *_, **__: kind(path, "x"), raising=False)
    _direct.write_past_the_cache(tmp_path / "file", PARTS[:count])
    assert (tmp_path / "file").read_bytes() == b"".join(PARTS[:count])
