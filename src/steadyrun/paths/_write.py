"""Writes that leave the old file or the new one, never a part of either."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterable
from typing import Any, cast

from steadyrun.paths._folders import ensure_dir
from steadyrun.paths._json import strict_json
from steadyrun.paths._path import Path, StrPath


def atomic_write(path: StrPath, data: bytes | str) -> None:
    """Replace the file `path` durably, making its folder if need be. Text is stored as UTF-8.

    A file that is there already keeps its permissions.
    """
    content = data.encode() if isinstance(data, str) else data
    target = Path(path)
    if not target.parent.is_dir():
        ensure_durable_dir(target.parent)
    if target.exists() and not target.is_file():  # a device or pipe must not be replaced
        target.write_bytes(content)
        return
    if target.is_symlink():
        target = target.resolve()
    # A name may have 255 bytes in all, and a character takes up to four.
    name = target.name if len(os.fsencode(target.name)) <= 200 else target.name[:50]
    staged = target.with_name(f".{name}.{os.urandom(6).hex()}.tmp")
    try:
        with open(staged, "xb") as file:
            with contextlib.suppress(OSError):  # the target is new, or the file system has no modes
                shutil.copymode(target, staged)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(staged, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            staged.unlink()
        if isinstance(error, OSError) and error.errno is not None:
            raise OSError(error.errno, error.strerror, str(target)) from None
        raise
    sync_dir(target.parent)


def sync_file(path: StrPath) -> None:
    """Make durable what has been written to a file that is closed already."""
    with open(path, "r+b" if os.name == "nt" else "rb") as file:  # Windows syncs no reader
        os.fsync(file.fileno())


def sync_dir(path: StrPath) -> None:
    """Make a folder's entries durable, where the file system can."""
    if os.name == "nt":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        os.close(descriptor)


def ensure_durable_dir(path: StrPath) -> None:
    """Make a folder that a power cut cannot take away.

    Levels that are there already are synced too: whoever made them may have been killed.
    """
    folder = ensure_dir(Path(path).absolute()).resolve()
    for level in (folder, *folder.parents):
        if os.path.ismount(level):
            break
        with contextlib.suppress(PermissionError):  # someone else's, so not newly made
            sync_dir(level.parent)


def write_json(data: object, path: StrPath) -> None:
    """Write indented, strictly valid JSON. A failed write leaves the earlier file whole.

    Tensors, NumPy values, paths, enums and dataclasses are converted. JSON has no NaN or
    infinity, so they become the strings `"NaN"`, `"Infinity"` and `"-Infinity"`, which `float`
    reads back. Missing folders are made.

    >>> import json
    >>> write_json({"acc": 0.5, "loss": float("nan")}, "results.json")
    >>> with open("results.json") as file:
    ...     json.load(file)
    {'acc': 0.5, 'loss': 'NaN'}
    """
    atomic_write(os.path.expanduser(path), strict_json(data, indent=2) + "\n")


def write_lines(path: StrPath, lines: Iterable[object]) -> None:
    r"""Write each item as one line of UTF-8. A failed write leaves the earlier file whole.

    >>> write_lines("ids.txt", ["a", 2])
    >>> with open("ids.txt") as file:
    ...     file.read()
    'a\n2\n'
    """
    if isinstance(lines, str | bytes):
        raise TypeError(f"lines must be a list of lines, but is the single text {lines!r}.")
    # A tensor prints as `tensor(3)`.
    texts = [str(cast(Any, line).tolist() if hasattr(line, "detach") else line) for line in lines]
    for index, text in enumerate(texts):
        if "\n" in text or "\r" in text:
            raise ValueError(
                f"Item {index} for {path} holds a line break, so it would not read back as one "
                f"line: {text!r}. Strip or split it."
            )
    atomic_write(os.path.expanduser(path), "".join(f"{text}\n" for text in texts))
