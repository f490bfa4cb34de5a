"""One look at a run in a store: the list of its files, and local copies of the small ones."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

import xxhash

from steadyrun._folder import LOCK, is_live
from steadyrun._format import (
    CHECKPOINTS,
    CONFIG,
    FIRST_ERROR,
    LOG,
    MANIFEST,
    METRICS,
    RECORD,
    Manifest,
    Record,
    folder_for,
    read_record,
)
from steadyrun._store import Stat, Store, unwatched
from steadyrun.checkpoint import read_step
from steadyrun.errors import CheckpointError, DamagedCheckpointError, FolderError, SteadyrunError
from steadyrun.metrics import Row, parse

TEXTS = (METRICS, CONFIG, LOG)
_A_MANIFEST = re.compile(rf"{CHECKPOINTS}/step-(\d{{8}}|[1-9]\d{{8,}})/{MANIFEST}", re.ASCII)


def folder_of(step: int) -> str:
    return folder_for(Path(), step).as_posix()


def manifest_of(step: int) -> str:
    return f"{folder_of(step)}/{MANIFEST}"


def steps_in(names: Iterable[str]) -> list[int]:
    """The steps that have a manifest, newest first."""
    matches = map(_A_MANIFEST.fullmatch, names)
    return sorted((int(match[1]) for match in matches if match), reverse=True)


class View:
    def __init__(self, store: Store, scratch: Path) -> None:
        self.store, self.address = store, store.address
        self.local = Path(tempfile.mkdtemp(dir=scratch))
        # The list comes first. metrics.jsonl is synced before a manifest is written, so the
        # file that is read after the list reaches as far as every checkpoint on it.
        self.files = store.files()
        self._refuse_links()
        self.manifests: dict[int, Manifest] = {}  # newest first
        self.damage: dict[int, str] = {}
        self.record: Record | None = None
        steps = steps_in(self.files)
        texts = [name for name in (RECORD, FIRST_ERROR, *TEXTS) if name in self.files]
        store.get([*map(manifest_of, steps), *texts], self.local, unwatched)
        for step in steps:
            try:
                if (self.local / manifest_of(step)).exists():  # or pruned since the list was made
                    self._read_manifest(step)
            except DamagedCheckpointError as error:
                self.damage[step] = self.placed(error)
            except CheckpointError as error:
                raise CheckpointError(self.placed(error)) from None
        if RECORD in self.files:
            try:
                self.record = read_record(self.local)
            except FolderError as error:
                raise FolderError(self.placed(error)) from None
        self.is_live = self.record is not None and is_live(self.record, self._silence)
        self._sound_steps = self._check_history()

    def _read_manifest(self, step: int) -> None:
        root = read_step(self.local, step, shards=False)
        names = [f"{folder_of(step)}/{name}" for shards in root.shards for name in shards.indexes]
        if names:
            self.store.get(names, self.local, unwatched)
        try:
            self.manifests[step] = root.with_shards()
        except DamagedCheckpointError:
            if self.manifest_now(step) == self.read(manifest_of(step)):  # or it has gone since
                raise

    @property
    def steps(self) -> list[int]:
        """Of its checkpoints, sound or damaged, newest first."""
        return sorted({*self.manifests, *self.damage}, reverse=True)

    def placed(self, error: SteadyrunError, local: Path | None = None) -> str:
        """The message about a local copy, with the name by which the user knows the file."""
        return str(error).replace(str(local or self.local), self.address.rstrip("/"))

    def read(self, name: str) -> bytes:
        return (self.local / name).read_bytes()

    def manifest(self, step: int) -> Manifest:
        if step in self.damage:
            raise DamagedCheckpointError(self.damage[step])
        return self.manifests[step]

    def manifest_now(self, step: int) -> bytes | None:
        """What the store holds by now, if anything: a live run deletes and replaces manifests."""
        with tempfile.TemporaryDirectory(dir=self.local) as scratch:
            self.store.get([manifest_of(step)], Path(scratch), unwatched)
            path = Path(scratch, manifest_of(step))
            return path.read_bytes() if path.exists() else None

    def has_history_of(self, step: int) -> bool:
        """Whether metrics.jsonl lets the checkpoint at `step` resume."""
        return step in self._sound_steps

    def matching_marks(self, manifests: dict[int, Manifest]) -> set[int]:
        """The steps of the checkpoints whose history this metrics.jsonl begins with."""
        marks = {step: manifest.run.metrics for step, manifest in manifests.items()}
        hasher, matching = xxhash.xxh3_128(), set()
        with open(self._history(), "rb") as stream:
            for step, mark in sorted(marks.items(), key=lambda item: item[1].size):
                while chunk := stream.read(min(mark.size - stream.tell(), 2**20)):
                    hasher.update(chunk)
                if hasher.hexdigest() == mark.hash:
                    matching.add(step)
        return matching

    def last_row(self, start: int, up_to: float = float("inf")) -> Row | None:
        """The last row from byte `start` on whose step is at most `up_to`."""
        last = None
        with open(self._history(), "rb") as stream:
            stream.seek(start)
            for row in map(parse, stream):
                if row is None or row["step"] > up_to:
                    break
                last = row
        return last

    def _history(self) -> Path:
        return self.local / METRICS if (self.local / METRICS).exists() else Path(os.devnull)

    def _check_history(self) -> set[int]:
        """Find the checkpoints that can resume, and cut off a row that was read while written."""
        sound = self.matching_marks(self.manifests)
        newest = next(iter(self.manifests), None)
        if (self.local / METRICS).exists() and (newest is None or newest in sound):
            end = 0 if newest is None else self.manifests[newest].run.metrics.size
            with open(self.local / METRICS, "r+b") as stream:
                stream.seek(end)
                for line in stream:
                    if parse(line) is None or not line.endswith(b"\n"):
                        break
                    end += len(line)
                stream.truncate(end)
        return sound

    def _silence(self) -> float:
        return self.store.now() - self.files.get(LOCK, Stat(0, 0)).modified

    def _refuse_links(self) -> None:
        """What lies behind a link is not on the list, so it would be missed or overwritten."""
        for name, stat in self.files.items():
            if not stat.is_plain and (
                name in (RECORD, CHECKPOINTS, *TEXTS) or name.startswith(f"{CHECKPOINTS}/step-")
            ):
                raise FolderError(
                    f"{name} in {self.address} is a symlink or a special file, which a transfer "
                    "does not follow. Put the real thing in its place."
                )
