"""manifest.json: what a checkpoint holds, where each tensor lies, and the hash of every byte.

docs/format.md describes the file. This module imports no torch.
"""

from __future__ import annotations

import errno
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from steadyrun import paths
from steadyrun._format._decoder import Decoder
from steadyrun._format._encoder import Encoder
from steadyrun._format._meta import Count, Meta, as_plain
from steadyrun._format._upgrade import upgrade_manifest
from steadyrun._format._values import Json
from steadyrun.errors import ChangeError, CheckpointError, DamagedCheckpointError, StateError

MANIFEST = "manifest.json"
FORMAT = 2
# With no separator, it stays in the folder.
FILE_NAME = re.compile(r"\w[\w.-]*\.(safetensors|shards\.json)", re.ASCII)

# Beside the state at the end of its step, a checkpoint may hold layers: names with these prefixes.
SCORED = "steadyrun.scored."  # the weights as they were when the best key was logged
AFTER = "steadyrun.after."  # the whole state again, saved after the loop

# The file opens with the hash of all that follows it. Every format version keeps this opening,
# so that a flipped bit in the version reads as damage and not as a newer format.
OPENING = b'{"steadyrun_hash":"'
_BODY_START = len(OPENING) + 32
# These say that the process is in trouble, not the file.
_NOT_DAMAGE = {errno.EACCES, errno.EPERM, errno.EMFILE, errno.ENFILE, errno.ENOMEM}


class Piece(msgspec.Struct, frozen=True):
    """A box within a tensor, stored row-major as `size` bytes from byte `start` of `file`."""

    file: str
    start: Count
    size: Count
    hash: str
    offset: tuple[Count, ...]
    shape: tuple[Count, ...]


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """A tensor. It has one piece, or one for each shard."""

    dtype: str
    shape: tuple[Count, ...]
    pieces: list[Piece]
    indexed: bool = False  # its pieces are listed by the ranks that wrote them

    def equals(self, other: Entry) -> bool:
        """Whether both hold the same values in the same boxes, wherever those are stored."""
        a, b = ({(p.offset, p.shape, p.hash) for p in one.pieces} for one in (self, other))
        return self.dtype == other.dtype and a == b

    @property
    def is_covered(self) -> bool:
        corners = [piece.offset for piece in self.pieces if piece.size]
        inside = all(
            start + length <= whole
            for piece in self.pieces
            for start, length, whole in zip(piece.offset, piece.shape, self.shape, strict=True)
        )
        volume = sum(math.prod(piece.shape) for piece in self.pieces)
        is_whole = len(set(corners)) == len(corners) and inside and volume == math.prod(self.shape)
        return is_whole and (len(corners) < 2 or self._is_grid())

    def _is_grid(self) -> bool:
        """Shards lie on a grid, so stretches of one dimension are the same or do not overlap."""
        for dim, whole in enumerate(self.shape):
            stretches = sorted({(p.offset[dim], p.shape[dim]) for p in self.pieces if p.size})
            starts = [*(start for start, _ in stretches), whole]
            if starts != [0, *(start + length for start, length in stretches)]:
                return False
        return True


class File(msgspec.Struct, frozen=True):
    size: Count
    header_size: Count
    header_hash: str


class Shards(msgspec.Struct, frozen=True):
    """The indexes of one save. Each rank's lists the pieces of split tensors that it wrote."""

    indexes: list[str]  # by rank
    twins: list[tuple[Count, ...]] = []  # ranks that held the same shards, and each wrote some
    is_after: bool = False  # it is the save of the AFTER layer

    def needed_by(self, share: int, shares: int) -> list[int]:
        """Which indexes a share of a run reads. On the same count, those list all that it held."""
        groups = self.twins if shares == len(self.indexes) else ()
        twins = (rank for group in groups if share in group for rank in group)
        return sorted({*range(share, len(self.indexes), shares), *twins})


class View(NamedTuple):
    """The state as one rank saw it: a tree of encoded values, and the tensors that it names."""

    state: Json
    tensors: dict[str, Entry]


@dataclass(frozen=True)
class Manifest:
    folder: Path
    meta: Meta | None  # a run has one, and `sr.checkpoint.save` none
    state: Json
    tensors: dict[str, Entry]
    others: dict[tuple[int, ...], View]  # what these ranks hold alike, and not as rank 0 does
    files: dict[str, File]  # an index is all header
    shards: tuple[Shards, ...] = ()
    is_partial: bool = False  # some indexes are not read, so their pieces are missing

    @property
    def run(self) -> Meta:
        """`meta`, for a checkpoint that was found in a run."""
        if self.meta is None:
            raise damaged(self.folder, "it was not saved by a run")
        return self.meta

    @cached_property
    def ranks(self) -> dict[int, View]:
        """For each rank, the top-level objects and tensors that differ from rank 0's."""
        ranks = sorted({rank for group in self.others for rank in group})
        return {rank: self._upon(View({}, {}), rank) for rank in ranks}

    def view(self, rank: int) -> View:
        return self._upon(View(self.state, self.tensors), rank)

    def _upon(self, view: View, rank: int) -> View:
        for own in (own for ranks, own in self.others.items() if rank in ranks):
            view = View(view.state | own.state, view.tensors | own.tensors)
        return view

    def entries(self) -> Iterator[tuple[str, Entry]]:
        for tensors in (self.tensors, *(view.tensors for view in self.others.values())):
            yield from tensors.items()

    def pieces(self) -> Iterator[Piece]:
        return (piece for _, entry in self.entries() for piece in entry.pieces)

    @cached_property
    def whole(self) -> Manifest:
        return self.with_shards() if self.is_partial else self

    def with_shards(self, share: int = 0, shares: int = 1) -> Manifest:
        """With the pieces from one share of the indexes: on the same count, a rank's own."""
        if not self.shards:
            return self
        manifest = replace(self.without_shards(), is_partial=shares > 1)
        with interpreting(self.folder):
            for shards in self.shards:
                for rank in shards.needed_by(share, shares):
                    name, tensors = shards.indexes[rank], manifest.view(rank).tensors
                    for key, piece in _read_index(self.folder, name, self.files[name]):
                        if not tensors[key].indexed:
                            raise ValueError(f"{name} lists {key}, which is not split")
                        tensors[key].pieces.append(piece)
            _check(manifest)
        return manifest

    def without_shards(self) -> Manifest:
        def bare(tensors: dict[str, Entry]) -> dict[str, Entry]:
            split = ((key, one) for key, one in tensors.items() if one.indexed)
            return tensors | {key: Entry(one.dtype, one.shape, [], True) for key, one in split}

        others = {ranks: View(own.state, bare(own.tensors)) for ranks, own in self.others.items()}
        is_partial = bool(self.shards)
        return replace(self, tensors=bare(self.tensors), others=others, is_partial=is_partial)

    def as_trained(self) -> Manifest:
        """The state at the end of the step, with the layers hidden."""
        return self._showing(None)

    def as_scored(self) -> Manifest:
        return self._showing(SCORED)

    def as_final(self) -> Manifest:
        meta = self.meta
        if meta is not None and meta.kinds_after is not None:
            meta = msgspec.structs.replace(meta, kinds=meta.kinds | meta.kinds_after)
        return replace(self._showing(AFTER), meta=meta)

    def _showing(self, layer: str | None) -> Manifest:
        """Only names change: tensors keep their keys, and every file still belongs."""

        def in_layer(state: Json) -> Json:
            names = (name for name in state if layer and name.startswith(layer))
            return {name.removeprefix(layer): state[name] for name in names}

        def shown(state: Json) -> Json:
            plain = (n for n in state if n not in covered and not n.startswith((SCORED, AFTER)))
            return {name: state[name] for name in plain} | in_layer(state)

        covered = in_layer(self.state)
        others = {ranks: View(shown(own.state), own.tensors) for ranks, own in self.others.items()}
        return replace(self, state=shown(self.state), others=others)

    def beneath(self, after: Manifest) -> Manifest:
        """This checkpoint with the meta of `after`, and its names as the only AFTER layer."""

        def joined(old: View, new: View) -> View:
            state, tensors = ({k: v for k, v in d.items() if not k.startswith(AFTER)} for d in old)
            return View(state | new.state, tensors | new.tensors)

        none = View({}, {})
        others = {
            ranks: joined(self.others.get(ranks, none), after.others.get(ranks, none))
            for ranks in sorted(self.others.keys() | after.others.keys())
        }
        state, tensors = joined(View(self.state, self.tensors), View(after.state, after.tensors))
        late = (msgspec.structs.replace(one, is_after=True) for one in after.shards)
        shards = (*(one for one in self.shards if not one.is_after), *late)
        both = replace(after, state=state, tensors=tensors, others=others, shards=shards)
        used = {piece.file for piece in both.pieces()}
        # Indexes are not read for this. They need the files of their own save, which begin alike.
        saves = tuple(one.indexes[0].partition("-")[0] + "-" for one in shards)
        files = {
            n: f for n, f in (self.files | after.files).items() if n in used or n.startswith(saves)
        }
        return replace(both, files=files, is_partial=bool(shards))


def write_index(folder: Path, stem: str, pieces: list[tuple[str, Piece]]) -> dict[str, File]:
    """A rank's index, for the manifest's `files`. Syncing the folder is the caller's."""
    data, name = msgspec.json.encode(pieces), f"{stem}.shards.json"
    with open(folder / name, "xb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())
    return {name: File(len(data), len(data), digest(data))}


def _read_index(folder: Path, name: str, file: File) -> list[tuple[str, Piece]]:
    with reading(folder, name):
        data = (folder / name).read_bytes()
    if digest(data) != file.header_hash:
        raise damaged(folder, f"{name} does not match its hash")
    return msgspec.json.decode(data, type=list[tuple[str, Piece]])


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


def is_foreign(folder: Path) -> bool:
    """Whether `folder` has another tool's manifest.json, and not a damaged one of ours."""
    try:
        with open(folder / MANIFEST, "rb") as stream:
            head = stream.read(2 * _BODY_START).rstrip(b"\0")
    except OSError:
        return False
    # Either side of the hash is proof enough, and so is a file that ends before it.
    is_ours = b'"steadyrun_hash"' in head or head[_BODY_START:].startswith(b'","format":')
    return not is_ours and not OPENING.startswith(head)


def read_manifest(folder: Path, *, shards: bool = True) -> Manifest:
    """Without `shards`, the ranks' indexes are left unread: they can be hundreds of megabytes."""
    with reading(folder, MANIFEST):
        data = (folder / MANIFEST).read_bytes()
    manifest = parse_manifest(data, folder)
    return manifest.with_shards() if shards else manifest


def parse_manifest(data: bytes, folder: Path) -> Manifest:
    if data[:_BODY_START] != OPENING + digest(data[_BODY_START:]).encode():
        raise damaged(folder, f"{MANIFEST} does not match its own hash")
    with interpreting(folder):
        document = json.loads(data)
        if document["format"] > FORMAT:
            raise CheckpointError(
                f"Checkpoint {folder} has format {document['format']}, and this steadyrun reads "
                f"formats up to {FORMAT}. Upgrade steadyrun."
            )
        upgrade_manifest(document)
        meta = Decoder(lenient=True).decode(document["meta"])
        manifest = Manifest(
            folder=folder,
            meta=None if meta == {} else msgspec.convert(meta, Meta),
            state=dict(document["state"]),
            tensors=msgspec.convert(document["tensors"], dict[str, Entry]),
            others={
                tuple(map(int, ranks.split(","))): View(
                    dict(view["state"]), msgspec.convert(view["tensors"], dict[str, Entry])
                )
                for ranks, view in document["ranks"].items()
            },
            files=msgspec.convert(document["files"], dict[str, File]),
            shards=(shards := msgspec.convert(document.get("shards", ()), tuple[Shards, ...])),
            is_partial=bool(shards),
        )
        _check(manifest)
    return manifest


def write_manifest(manifest: Manifest) -> None:
    """Commit the checkpoint. Its files must be durable already."""
    manifest = manifest.without_shards() if manifest.shards else manifest
    document = {
        "format": FORMAT,
        "meta": Encoder().encode(as_plain(manifest.meta) or {}),
        "files": msgspec.to_builtins(manifest.files),
        "state": manifest.state,
        "tensors": msgspec.to_builtins(manifest.tensors),
        "shards": msgspec.to_builtins(manifest.shards),
        "ranks": {
            ",".join(map(str, ranks)): {"state": state, "tensors": msgspec.to_builtins(tensors)}
            for ranks, (state, tensors) in manifest.others.items()
        },
    }
    paths.atomic_write(manifest.folder / MANIFEST, seal(document))


def seal(document: dict[str, Json]) -> bytes:
    text = json.dumps(document, allow_nan=False, separators=(",", ":"))
    body = f'",{text[1:]}\n'.encode()
    return OPENING + digest(body).encode() + body


def _check(manifest: Manifest) -> None:
    for name, file in manifest.files.items():
        if not FILE_NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not a file in the checkpoint's folder")
        if file.header_size > file.size:
            raise ValueError(f"{name} has impossible sizes")
    for shards in manifest.shards:
        if not shards.indexes or not {*shards.indexes} <= manifest.files.keys():
            raise ValueError("its shards name files that it does not have")
    for key, entry in manifest.entries():
        for piece in entry.pieces:
            if piece.start + piece.size > manifest.files[piece.file].size:
                raise ValueError(f"{key} lies outside {piece.file}")
        if not (manifest.is_partial and entry.indexed) and not entry.is_covered:
            raise ValueError(f"the pieces of {key} do not cover it: they overlap, or leave gaps")
