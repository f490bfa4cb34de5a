"""A run in a bucket, through fsspec. An object appears whole and durable, or not at all."""

from __future__ import annotations

import errno
import importlib
import itertools
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from steadyrun import paths
from steadyrun._secrets import hide
from steadyrun._store._store import Advance, Conflict, Stat, Store, Stretch
from steadyrun._threads import in_threads
from steadyrun.errors import FolderError, MissingExtraError

Answer = dict[str, Any]  # the fields of a reply from the service, or from fsspec
T = TypeVar("T")

PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_RETRY_FOR = 10.0  # seconds from a request's first failure
_PIECE = 32 * 2**20  # of a download, several of which come at once
# As each service calls them.
_VERSION, _TIME = ("ETag", "generation", "etag"), ("LastModified", "mtime", "last_modified")


class BucketStore(Store):
    keeps_times = False
    reads_parts = True
    can_be_unmounted = False
    _advice = "Check the bucket's name and the credentials."

    def __init__(self, address: str, **options: Any) -> None:
        self.address = hide(address)
        scheme, _, place = address.partition("://")
        if not place.partition("/")[0]:
            raise ValueError(f"{self.address!r} names no bucket. Write {scheme}://BUCKET/PATH.")
        package = PACKAGES[scheme]
        try:
            importlib.import_module(package)
            from fsspec import url_to_fs  # type: ignore[import-untyped]

            self._fs, root = url_to_fs(
                address, use_listings_cache=False, skip_instance_cache=True, **options
            )
        except ImportError as error:
            extra = ", or install steadyrun with its [s3] extra" * (scheme == "s3")
            raise MissingExtraError(
                f"{self.address} needs {package}: pip install {package}{extra}."
            ) from error
        self._root: str = root.rstrip("/")

    def files(self) -> dict[str, Stat]:
        found = self._listing()
        if found.get(self._root, {}).get("type") == "file":
            raise FolderError(f"{self.address} is a file. Name a run's folder.")
        return {
            key.removeprefix(f"{self._root}/"): _stat(info)
            for key, info in found.items()
            if info["type"] == "file" and not key.endswith("/")
        }

    def _listing(self) -> dict[str, Answer]:
        found: dict[str, Answer] = self._try(lambda: self._fs.find(self._root, detail=True))
        if not found:  # a missing bucket must not pass for an empty one
            self._try(lambda: self._fs.ls(self._root.partition("/")[0]))
        return found

    def stat(self, names: Sequence[str]) -> dict[str, Stat]:
        found = zip(names, in_threads(self._info, names), strict=True)
        return {name: _stat(info) for name, info in found if info}

    def _info(self, name: str) -> Answer:
        def ask() -> Answer:
            with suppress(FileNotFoundError):
                info: Answer = self._fs.info(self._key(name))
                return info if info["type"] == "file" else {}
            return {}

        return self._try(ask)

    def get(self, names: Sequence[str], local: Path, advance: Advance) -> None:
        def get_one(name: str) -> None:
            path = local / name
            with suppress(FileNotFoundError):
                modified = self._download(name, paths.ensure_parent(path))
                os.utime(path, (modified, modified))
                advance(path.stat().st_size)

        in_threads(lambda name: self._try(lambda: get_one(name)), names)

    def _download(self, name: str, path: Path) -> float:
        """Returns when the object was written."""
        modified = _stat(self._fs.info(self._key(name))).modified
        self._fs.get_file(self._key(name), str(path))
        return modified

    def get_part(
        self, name: str, stretches: Sequence[Stretch], target: Path, advance: Advance
    ) -> None:
        def go_on(stream: BinaryIO, end: int) -> bool:
            """Whether more is to come. A connection that is cut loses nothing that it brought."""
            start = stream.tell()
            try:
                self._read(name, start, end, lambda data: advance(stream.write(data)))
            except FileNotFoundError:
                pass
            except Exception:
                if stream.tell() == start:
                    raise
                return stream.tell() < end
            return False

        def get_piece(piece: tuple[int, int]) -> None:
            with open(target, "r+b") as stream:
                stream.seek(piece[0])
                while self._try(lambda: go_on(stream, piece[1])):
                    pass

        pieces = [
            (at, min(at + _PIECE, start + size))
            for start, size in stretches
            for at in range(start, start + size, _PIECE)
        ]
        in_threads(get_piece, pieces)

    def _read(self, name: str, start: int, end: int, take: Callable[[bytes], object]) -> None:
        take(self._fs.cat_file(self._key(name), start=start, end=end))

    def put(self, names: Sequence[str], local: Path, advance: Advance) -> None:
        def put_one(name: str) -> None:
            with suppress(FileNotFoundError):  # only here: a missing bucket is a FolderError
                size = (local / name).stat().st_size
                self._upload(name, local / name)
                advance(size)

        in_threads(put_one, names)

    def _upload(self, name: str, source: Path, **condition: str) -> object:
        return self._try(lambda: self._fs.put_file(str(source), self._key(name), **condition))

    def version(self, name: str) -> str | None:
        info = self._info(name)
        return next((str(info[key]) for key in _VERSION if key in info), None)

    def write(self, name: str, source: Path, replacing: str | None) -> str:
        # fsspec has a condition only for creating. Of two that replace a file in the same moment,
        # the earlier learns of it at its next write.
        if self.version(name) != replacing:
            raise Conflict(name)
        self._upload(name, source, mode="overwrite" if replacing else "create")
        return self.version(name) or ""

    def sync(self, names: Sequence[str]) -> None:
        pass

    def delete(self, names: Sequence[str]) -> None:
        def delete_one(name: str) -> None:
            with suppress(FileNotFoundError):
                self._fs.rm_file(self._key(name))

        in_threads(lambda name: self._try(lambda: delete_one(name)), names)

    def _key(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _try(self, request: Callable[[], T]) -> T:
        """Repeat `request` while it fails in a way that may pass."""
        deadline = math.inf
        for failures in itertools.count():
            try:
                return request()
            except Exception as error:  # each service's library has errors of its own
                if self._is_conflict(error):
                    raise Conflict(str(error)) from error
                if _is_about_this_machine(error):
                    raise
                deadline = min(deadline, time.monotonic() + _RETRY_FOR)
                if time.monotonic() > deadline or not self._may_pass(error):
                    cause = str(error).rstrip(".") or type(error).__name__
                    raise FolderError(
                        f"Cannot use {self.address}: {cause}. {self._advice}"
                    ) from error
            time.sleep(min(0.05 * 2**failures, 1))
        raise AssertionError

    def _is_conflict(self, error: Exception) -> bool:
        return isinstance(error, FileExistsError)

    def _may_pass(self, error: Exception) -> bool:
        return not isinstance(error, FileNotFoundError | PermissionError | ValueError | TypeError)


def _is_about_this_machine(error: Exception) -> bool:
    if not isinstance(error, OSError):
        return False
    return os.path.isabs(str(error.filename)) or error.errno in (errno.ENOSPC, errno.EDQUOT)


def _stat(info: Answer) -> Stat:
    times = (info[key] for key in _TIME if isinstance(info.get(key), datetime))
    return Stat(int(info["size"]), next((int(each.timestamp()) for each in times), 0))
