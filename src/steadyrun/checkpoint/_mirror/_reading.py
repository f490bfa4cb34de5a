"""Read one checkpoint where it lies, fetching only the bytes that are asked for."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from steadyrun._format import (
    CHECKPOINTS,
    MANIFEST,
    RECORD,
    Manifest,
    Record,
    Span,
    read_header,
    read_record,
)
from steadyrun._store import Store, Stretch, open_store, unwatched
from steadyrun._threads import in_threads
from steadyrun.checkpoint._choice import choose_step, read_step
from steadyrun.checkpoint._mirror._copy import committed_steps, upload_of
from steadyrun.checkpoint._mirror._files import name_of
from steadyrun.errors import DamagedCheckpointError, FolderError, SteadyrunError

T = TypeVar("T")
_TRIES = 10
_A_CHECKPOINT = re.compile(rf"(.+)/{CHECKPOINTS}/step-(\d{{8,}})(?:/|/{MANIFEST})?", re.DOTALL)


def use_remote(
    address: str,
    at: str | int,
    use: Callable[[Manifest], T],
    vet: Callable[[Record | None, Manifest], None] = lambda record, manifest: None,
) -> T:
    """As `use_checkpoint`, for a run or one of its checkpoints on another machine."""
    if at == "last" and (named := _A_CHECKPOINT.fullmatch(address)):
        address, at = named[1], int(named[2])
    if isinstance(at, str) and at not in ("last", "best"):
        raise ValueError(f"At an address, at= is 'last', 'best' or a step, not {at!r}.")
    store = open_store(address)
    for tries_left in reversed(range(_TRIES)):
        version = store.version(RECORD)
        with TemporaryDirectory(prefix="steadyrun-") as scratch:
            try:
                store.get([RECORD] * (version is not None), Path(scratch), unwatched)
                record, manifest = _open(store, Path(scratch), at)
                vet(record, manifest)
                return use(manifest)
            except SteadyrunError as error:
                is_damage = isinstance(error, DamagedCheckpointError)
                if not (is_damage and tries_left and store.version(RECORD) != version):  # pruned
                    error.args = (str(error).replace(scratch, store.address.rstrip("/")),)
                    raise
    raise AssertionError


def use_own_mirror(
    run_dir: Path, at: str | int, use: Callable[[Manifest], T], lack: Exception
) -> T:
    """For a run whose folder has only some of its files. Raises `lack` if that does not help."""
    own: Record | None = None
    with suppress(OSError, FolderError):
        own = read_record(run_dir)
    if own is None or "mirror" not in own:
        raise lack
    if own["attempts"]:  # or else it is the folder of a rank that does not lead, and knows nothing
        steps = {"last": own["checkpoint"], "best": own["best"] and own["best"]["step"]}
        if (step := steps.get(str(at), at)) is None:
            raise lack
        at = step

    def vet(theirs: Record | None, manifest: Manifest) -> None:
        if theirs is None or theirs["id"] != own["id"]:
            raise lack
        if own["attempts"] and len(theirs.get("rollbacks", [])) != len(own.get("rollbacks", [])):
            raise lack
        with suppress(FileNotFoundError):
            here = (run_dir / name_of(manifest.run.step, MANIFEST)).read_bytes()
            if here != (manifest.folder / MANIFEST).read_bytes():
                raise lack

    try:
        return use_remote(own["mirror"]["address"], at, use, vet)
    except FileNotFoundError:
        raise lack from None


def _open(store: Store, local: Path, at: str | int) -> tuple[Record | None, Manifest]:
    record = read_record(local) if (local / RECORD).exists() else None
    steps = committed_steps(record, [] if upload_of(record) else list(store.files()))
    if record is None and not steps:
        raise FileNotFoundError(f"{store.address} is not a run: it has no {RECORD}.")

    def read(step: int) -> Manifest:
        if not (local / name_of(step, MANIFEST)).exists():
            store.get([name_of(step, MANIFEST)], local, unwatched)
        return read_step(local, step, shards=False)

    root = read(choose_step(store.address, at, steps, record, read))
    return record, replace(root, supply=_Sparse(store, root).supply).with_shards()


class _Sparse:
    """A checkpoint's files, with holes wherever nothing has been read."""

    def __init__(self, store: Store, root: Manifest) -> None:
        self._store, self._root = store, root
        self._fetched: dict[str, set[Span]] = {}
        self._lock = threading.Lock()

    def supply(self, needs: Mapping[str, Sequence[Span]]) -> None:
        with self._lock:
            in_threads(lambda name: self._fetch(name, needs[name]), list(needs))

    def _fetch(self, name: str, spans: Sequence[Span]) -> None:
        path, file = self._root.folder / name, self._root.files[name]
        if name not in self._fetched:
            with open(path, "wb") as stream:
                stream.truncate(file.size)
        elif not self._store.reads_parts:
            return
        fetched = self._fetched.setdefault(name, set())
        if new := {read_header(file), *spans} - fetched:
            self._store.get_part(name_of(self._root.run.step, name), _joined(new), path, unwatched)
            fetched |= new


def _joined(spans: Iterable[Span]) -> list[Stretch]:
    """Neighbours come in one request."""
    stretches: list[Stretch] = []
    for start, size, _ in sorted(spans):
        if stretches and sum(stretches[-1]) == start:
            stretches[-1] = stretches[-1][0], stretches[-1][1] + size
        else:
            stretches.append((start, size))
    return stretches
