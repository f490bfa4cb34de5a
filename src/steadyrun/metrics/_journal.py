"""Writes metrics.jsonl, and winds it back to a checkpoint so that a run has one history."""

from __future__ import annotations

from pathlib import Path

import xxhash

from steadyrun import console, paths
from steadyrun._format import Mark
from steadyrun.metrics._history import Row, lines, parse


class Journal:
    """The newest row stays open to updates. It is rewritten in place; nothing before it ever is."""

    def __init__(self, path: Path, mark: Mark, step: int) -> None:
        """Go on from the checkpoint at `step`. Nothing is written before the first `add`."""
        self._path = path
        self._size: int = mark.size
        self._hasher = xxhash.xxh3_128()
        self._failing = False
        self._end: int | None = None  # of the newest row, while the file is as we wrote it
        *settled, newest = mark.tail.encode().splitlines(keepends=True) or [b""]
        self._unwritten = b"".join(settled)
        self.newest = parse(newest)
        found = self._read_up_to_mark(step)
        self.is_intact = self._hasher.hexdigest() == mark.hash
        # The file's row for `step` has no hash, so the checkpoint's replaces it.
        self.replaces_row = (
            found is not None and found["step"] == step and repr(found) != repr(self.newest)
        )

    @classmethod
    def salvage(cls, path: Path, mark: Mark, step: int) -> Journal:
        """Go on with the rows up to `step` that can still be read."""
        old = path.read_bytes() if path.exists() else b""
        found = map(parse, [*old.splitlines(), *mark.tail.encode().splitlines()])
        by_step = {row["step"]: row for row in found if row and row["step"] <= step}
        if old:
            paths.atomic_write(path.with_name(f"damaged-{path.name}"), old)
        journal = cls(path, Mark(), -1)
        journal.add([by_step[key] for key in sorted(by_step)])
        return journal

    def add(self, rows: list[Row]) -> list[Row]:
        """Record `rows`, and return what is new in them. A failing disk only delays the writing."""
        news, settled, only_adds_keys = [], [], True
        for row in rows:
            if self.newest is None or row["step"] > self.newest["step"]:
                settled += [self.newest] if self.newest else []
                self.newest = dict(row)
                news.append(row)
                only_adds_keys = False
            elif row["step"] == self.newest["step"]:
                changed = {k: v for k, v in row.items() if repr(self.newest.get(k)) != repr(v)}
                only_adds_keys &= self.newest.keys().isdisjoint(changed)
                self.newest |= changed
                news += [{"step": row["step"], **changed}] if changed else []
        self._unwritten += lines(settled)
        try:
            if rows and only_adds_keys and self._end is not None:
                self._extend({key: value for row in news for key, value in row.items()}, self._end)
            else:
                self._write()
        except OSError as error:
            self._end = None
            if not self._failing:
                console.get_logger().warning(
                    "Cannot write %s: %s. Training goes on, and checkpoints hold the new rows.",
                    self._path,
                    error.strerror,
                )
            self._failing = True
        else:
            self._failing = False
        return news

    def mark(self) -> Mark:
        return Mark(self._size, self._hasher.hexdigest(), self._tail().decode())

    def sync(self) -> None:
        """Make what `mark` has described durable. Safe beside `add`, from another thread."""
        if self._path.is_file():
            paths.sync_file(self._path)
            paths.sync_dir(self._path.parent)

    def _tail(self) -> bytes:
        return self._unwritten + lines([self.newest] if self.newest else [])

    def _write(self) -> None:
        with open(self._path, "r+b" if self._path.exists() else "wb") as stream:
            # Cut first: a kill must not leave the end of an old row behind a new one.
            stream.truncate(self._size)
            stream.seek(self._size)
            stream.write(self._tail())
            self._end = stream.tell()
        self._hasher.update(self._unwritten)
        self._size += len(self._unwritten)
        self._unwritten = b""

    def _extend(self, values: Row, end: int) -> None:
        """Add keys to the newest row. Rewriting it for each would take quadratic time."""
        values.pop("step", None)
        if values:
            with open(self._path, "r+b") as stream:
                stream.seek(end - len(b"}\n"))
                stream.write(b", " + lines([values])[1:])
                self._end = stream.tell()

    def _read_up_to_mark(self, step: int) -> Row | None:
        """Hash the settled part, and return the first row after it from `step` on."""
        if not self._path.is_file():
            return None
        with open(self._path, "rb") as stream:
            left = self._size
            while left and (chunk := stream.read(min(left, 2**20))):
                self._hasher.update(chunk)
                left -= len(chunk)
            return next((row for row in map(parse, stream) if row and row["step"] >= step), None)
