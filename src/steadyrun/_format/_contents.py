"""What a checkpoint holds and where each tensor lies, with the ranks' indexes of shards."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec

from steadyrun._format._damage import damaged, digest, interpreting, reading
from steadyrun._format._meta import Count, Meta
from steadyrun._format._values import Json

# With no separator, it stays in the folder.
FILE_NAME = re.compile(r"\w[\w.-]*\.(safetensors|shards\.json)", re.ASCII)

# Beside the state at the end of its step, a checkpoint may hold layers: names with these prefixes.
SCORED = "steadyrun.scored."  # the weights as they were when the best key was logged
AFTER = "steadyrun.after."  # the whole state again, saved after the loop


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


class Span(NamedTuple):
    start: int
    size: int
    hash: str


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
    # Where the files are not all in `folder`: called with what is about to be read of each.
    supply: Callable[[Mapping[str, Sequence[Span]]], None] | None = None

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
        if self.supply is not None:
            self.supply({s.indexes[r]: () for s in self.shards for r in s.needed_by(share, shares)})
        with interpreting(self.folder):
            for shards in self.shards:
                for rank in shards.needed_by(share, shares):
                    name, tensors = shards.indexes[rank], manifest.view(rank).tensors
                    for key, piece in read_index(self.folder, name, self.files[name]):
                        if not tensors[key].indexed:
                            raise ValueError(f"{name} lists {key}, which is not split")
                        tensors[key].pieces.append(piece)
            check(manifest)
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


def read_index(folder: Path, name: str, file: File) -> list[tuple[str, Piece]]:
    with reading(folder, name):
        data = (folder / name).read_bytes()
    if digest(data) != file.header_hash:
        raise damaged(folder, f"{name} does not match its hash")
    return msgspec.json.decode(data, type=list[tuple[str, Piece]])


def check(manifest: Manifest) -> None:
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
