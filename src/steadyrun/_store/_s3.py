"""A run at `s3://bucket/path`. An object appears whole and durable, or not at all."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from steadyrun import paths
from steadyrun._store._store import Advance, Stat, Store
from steadyrun._threads import in_threads
from steadyrun.errors import FolderError, MissingExtraError


class S3Store(Store):
    keeps_times = False

    def __init__(self, address: str) -> None:
        self.address = address
        self._root = address.removeprefix("s3://").rstrip("/")
        if not self._root.partition("/")[0]:
            raise ValueError(f"{address!r} names no bucket. Write s3://BUCKET/PATH.")
        try:
            import s3fs  # type: ignore[import-untyped]
        except ImportError as error:
            raise MissingExtraError(
                f"{address} needs s3fs: pip install s3fs, or install steadyrun with its [s3] extra."
            ) from error
        self._s3 = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)

    def files(self) -> dict[str, Stat]:
        with self._explained():
            found = self._s3.find(self._root, detail=True)
        if self._root in found:
            raise FolderError(f"{self.address} is a file. Name a run's folder.")
        return {
            key.removeprefix(f"{self._root}/"): _stat(info)
            for key, info in found.items()
            if info["type"] == "file" and not key.endswith("/")
        }

    def stat(self, names: Sequence[str]) -> dict[str, Stat]:
        found = {}

        def stat_one(name: str) -> None:
            with suppress(FileNotFoundError):
                if (info := self._s3.info(f"{self._root}/{name}"))["type"] == "file":
                    found[name] = _stat(info)

        self._each(stat_one, names)
        return found

    def get(self, names: Sequence[str], local: Path, advance: Advance) -> None:
        def get_one(name: str) -> None:
            key, path = f"{self._root}/{name}", local / name
            with suppress(FileNotFoundError):
                modified = self._s3.modified(key).timestamp()
                # In parts, an object that is replaced meanwhile would arrive as a mixture.
                self._s3.get_file(key, str(paths.ensure_parent(path)), max_concurrency=1)
                os.utime(path, (modified, modified))
                advance(path.stat().st_size)

        self._each(get_one, names)

    def put(self, names: Sequence[str], local: Path, advance: Advance) -> None:
        def put_one(name: str) -> None:
            try:
                size = (local / name).stat().st_size
                self._s3.put_file(str(local / name), f"{self._root}/{name}")
                advance(size)
            except FileNotFoundError:
                if (local / name).exists():  # so it is the bucket that is missing
                    raise

        self._each(put_one, names)

    def sync(self, names: Sequence[str]) -> None:
        pass

    def delete(self, names: Sequence[str]) -> None:
        self._each(lambda name: self._s3.rm_file(f"{self._root}/{name}"), names)

    def _each(self, work: Callable[[str], object], names: Sequence[str]) -> None:
        with self._explained():
            in_threads(work, names)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError  # type: ignore[import-untyped]

        try:
            yield
        except (BotoCoreError, ClientError, PermissionError, FileNotFoundError) as error:
            raise FolderError(
                f"Cannot use {self.address}: {str(error).rstrip('.')}. Check the bucket's name, "
                "the AWS credentials and, for a server other than Amazon's, AWS_ENDPOINT_URL."
            ) from error


def _stat(info: dict[str, Any]) -> Stat:
    return Stat(info["size"], int(info["LastModified"].timestamp()))
