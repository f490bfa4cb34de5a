"""The hash that finds damage in a checkpoint, and the errors that report it."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import xxhash

from steadyrun.errors import ChangeError, CheckpointError, DamagedCheckpointError, StateError

MANIFEST = "manifest.json"
# These say that the process is in trouble, not the file.
_NOT_DAMAGE = {errno.EACCES, errno.EPERM, errno.EMFILE, errno.ENFILE, errno.ENOMEM}


def digest(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def damaged(folder: Path, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"Checkpoint {folder} is damaged: {cause}.")


@contextmanager
def reading(folder: Path, name: str) -> Iterator[None]:
    """Turn a failure to read one of a checkpoint's files into the right error."""
    try:
        yield
    except FileNotFoundError:
        raise damaged(folder, f"{name} is missing") from None
    except OSError as error:
        if error.errno in _NOT_DAMAGE:
            raise CheckpointError(f"Cannot read {folder / name}: {error.strerror}.") from error
        raise damaged(folder, f"{name} cannot be read ({error.strerror})") from error


@contextmanager
def interpreting(folder: Path) -> Iterator[None]:
    """A manifest can match its hash and still be nonsense, if steadyrun did not write it."""
    try:
        yield
    except (ChangeError, CheckpointError, StateError):
        raise
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        ArithmeticError,
        RecursionError,
        msgspec.DecodeError,
    ) as e:
        raise damaged(folder, f"{MANIFEST} is malformed ({type(e).__name__}: {e})") from e
