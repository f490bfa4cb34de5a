"""A checkpoint's files one at a time, so that each rank can verify and move its own."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import xxhash

from steadyrun import paths
from steadyrun._format import (
    CHECKPOINTS,
    MANIFEST,
    File,
    Manifest,
    Mark,
    Meta,
    Span,
    checkpoint_folders,
    damaged,
    digest,
    file_spans,
    folder_for,
    parse_manifest,
    read_header,
    read_index,
    reading,
    verify_file,
)
from steadyrun._store import Advance, Store
from steadyrun.errors import DamagedCheckpointError

_WRITER = re.compile(r"gen\d+-rank(\d+)")


def name_of(step: int, file: str = "") -> str:
    """Within the mirror."""
    return folder_for(Path(), step).joinpath(file).as_posix()


def step_of(name: str) -> int | None:
    found = re.match(rf"{CHECKPOINTS}/step-(\d{{8,}})/", name, re.ASCII)
    return int(found[1]) if found else None


class Item(NamedTuple):
    """One file, and all that is needed to verify it."""

    step: int
    name: str
    file: File
    spans: tuple[Span, ...]
    listed_in: tuple[str, File] | None  # the index that has its other spans

    @property
    def writer(self) -> int:
        found = _WRITER.match(self.name)
        return int(found[1]) if found else 0

    def verify(self, run_dir: Path, path: Path | None = None) -> None:
        folder = folder_for(run_dir, self.step)
        indexed = _indexed(folder, *self.listed_in).get(self.name, []) if self.listed_in else []
        verify_file(path or folder / self.name, self.file.size, [*self.spans, *indexed])

    def download(self, store: Store, run_dir: Path, advance: Advance) -> None:
        """It takes the place of what is there, and so never writes through a hard link."""
        target = paths.ensure_parent(run_dir / name_of(self.step, self.name))
        staged = target.with_name(f".{self.name}.part")
        for _ in range(2):  # the fault may have been the network's
            staged.write_bytes(b"")
            store.get_part(name_of(self.step, self.name), [(0, self.file.size)], staged, advance)
            with suppress(DamagedCheckpointError):
                self.verify(run_dir, staged)
                os.replace(staged, target)
                return
        staged.unlink()
        raise DamagedCheckpointError(
            f"Checkpoint {store.address.rstrip('/')}/{name_of(self.step)} is damaged: {self.name} "
            "is missing, or does not match its hash."
        )


@lru_cache(maxsize=4)
def _indexed(folder: Path, name: str, file: File) -> dict[str, list[Span]]:
    spans = defaultdict(list)
    for _, piece in read_index(folder, name, file):
        spans[piece.file].append(Span(piece.start, piece.size, piece.hash))
    return spans


def items_of(manifest: Manifest) -> dict[str, Item]:
    """By name. It reads no index."""
    root = manifest.without_shards() if manifest.shards else manifest
    spans, items = file_spans(root, root.pieces()), {}
    indexes = {n.partition(".")[0]: (n, root.files[n]) for one in root.shards for n in one.indexes}
    for name, file in root.files.items():
        index = indexes.get(name.rpartition("-")[0])
        own = tuple(spans.get(name, [read_header(file)]))
        items[name] = Item(root.run.step, name, file, own, index)
    return items


class Listed(NamedTuple):
    """What is worth remembering of a manifest, which can be large."""

    meta: Meta
    digest: str
    files: dict[str, tuple[int, str]]  # each one's size, and a hash of its hashes

    @classmethod
    def read(cls, run_dir: Path, step: int) -> Listed:
        folder = folder_for(run_dir, step)
        with reading(folder, MANIFEST):
            document = (folder / MANIFEST).read_bytes()
        manifest = parse_manifest(document, folder)
        if manifest.run.step != step:
            raise damaged(folder, "it is not the checkpoint that its name says")
        items = items_of(manifest).items()
        files = {name: (item.file.size, digest(ascii(item).encode())) for name, item in items}
        return cls(manifest.run, digest(document), files)

    def clashes_with(self, other: Listed) -> bool:
        """Whether the two cannot lie in one folder."""
        return any(other.files.get(name, file) != file for name, file in self.files.items())


class Shelf:
    """The checkpoints in a folder. Each manifest is read again only once it has changed."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._known: dict[tuple[int, int, int], Listed] = {}

    def read(self) -> dict[int, Listed]:
        found = {}
        for step, folder in checkpoint_folders(self._run_dir).items():
            with suppress(FileNotFoundError, NotADirectoryError, DamagedCheckpointError):
                status = (folder / MANIFEST).stat()
                key = step, status.st_ino, status.st_mtime_ns
                found[key] = self._known.get(key) or Listed.read(self._run_dir, step)
        self._known = found
        return {key[0]: listed for key, listed in found.items()}


def begins_with(history: Path, mark: Mark) -> bool:
    """Whether a checkpoint with this mark can go on with the file."""
    hasher = xxhash.xxh3_128()
    with suppress(FileNotFoundError), open(history, "rb") as stream:
        while chunk := stream.read(min(mark.size - stream.tell(), 2**20)):
            hasher.update(chunk)
    return hasher.hexdigest() == mark.hash


def needed_with(meta: Meta, among: Collection[int]) -> list[int]:
    """The other checkpoints that a run at `meta` may read: its bests, and its phases' ends."""
    bests = (score.step for score in (meta.best, *meta.earlier_bests) if score is not None)
    return sorted(step for step in {*meta.earlier_steps, *bests} - {meta.step} if step in among)
