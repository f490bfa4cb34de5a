"""Ranges of bytes in files, read into memory of our own.

Nothing is mapped: a mapped tensor changes, or kills the process, when its file is overwritten.
"""

import contextlib
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import IO, Any

import torch

from steadyrun.checkpoint._foreign._pickle import MALFORMED
from steadyrun.errors import CheckpointError, DamagedCheckpointError


def damaged(path: Path, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"{path} {cause}. Copy or download it again, or use an earlier checkpoint."
    )


@contextlib.contextmanager
def parsing(path: Path, what: str) -> Iterator[None]:
    """Report any failure to make sense of `path` as damage to it."""
    try:
        yield
    except CheckpointError:
        raise
    except MALFORMED as error:
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise damaged(path, f"is truncated or damaged: cannot read {what} ({cause})") from error


def shard_path(index: Path, name: str) -> Path:
    """The file that an index names. It may be a symlink, as it is in Hugging Face's cache."""
    spelled = PureWindowsPath(name)  # knows both kinds of slash
    if spelled.anchor or ".." in spelled.parts:
        raise CheckpointError(
            f"{index} points outside its folder, to {name!r}. Shards must lie beside their index."
        )
    path = index.parent.joinpath(*spelled.parts)
    if not path.is_file():
        raise damaged(index.parent, f"is missing the shard {name!r}, which {index.name} lists")
    return path


@dataclass(frozen=True)
class Span:
    """Some bytes of one version of a file. No descriptor is held: there may be thousands."""

    path: Path
    version: tuple[int, ...]
    start: int
    size: int

    @classmethod
    def whole(cls, path: Path) -> "Span":
        status = path.stat()
        return cls(path, _version(status), 0, status.st_size)

    def part(self, start: int, size: int) -> "Span":
        if start < 0 or size < 0:
            raise ValueError(f"{size} bytes at offset {start}")
        if start + size > self.size:
            raise damaged(
                self.path, f"is truncated: {start + size - self.size:,} bytes are missing"
            )
        return replace(self, start=self.start + start, size=size)

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self.path.open("rb", buffering=0) as file:
            try:
                yield io.BufferedReader(_Window(file, self))
            finally:
                if _version(os.fstat(file.fileno())) != self.version:
                    raise CheckpointError(
                        f"{self.path} changed while it was being read. "
                        "Try again once it has been written."
                    )

    def read(self) -> torch.Tensor:
        data = torch.empty(self.size, dtype=torch.uint8, device="cpu")
        with self.open() as stream:
            if stream.readinto(data.numpy()) != self.size:  # type: ignore[attr-defined]
                raise damaged(self.path, "is truncated")
        return data


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class _Window(io.RawIOBase):
    """A span, as a file of its own."""

    def __init__(self, file: io.FileIO, span: Span) -> None:
        self._file, self._span, self._position = file, span, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._span.size)[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        left = self._span.size - self._position
        if left <= 0:
            return 0
        self._file.seek(self._span.start + self._position)
        count = self._file.readinto(memoryview(buffer)[:left]) or 0
        self._position += count
        return count
