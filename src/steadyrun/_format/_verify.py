"""Rehash a checkpoint's files. This module imports no torch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import xxhash

from steadyrun._format._contents import File, Manifest, Piece, Span
from steadyrun._format._damage import damaged, reading
from steadyrun._threads import in_threads

_CHUNK = 2**20  # small enough to be hashed straight from the processor's cache


def verify_checkpoint(manifest: Manifest, *, share: int = 0, shares: int = 1) -> None:
    """Raise DamagedCheckpointError unless every byte is as written. Ranks each take a share.

    A partial manifest must have this share's indexes. The files that they list are its own.
    """
    indexes = (name for shards in manifest.shards for name in shards.indexes[share::shares])
    writers = {name.partition(".")[0] for name in indexes}
    listed, indexed = list[Piece](), list[Piece]()
    for _, entry in manifest.entries():
        (indexed if entry.indexed and manifest.is_partial else listed).extend(entry.pieces)
    files = set(sorted({piece.file for piece in listed})[share::shares])
    pieces = [piece for piece in listed if piece.file in files]
    pieces += (piece for piece in indexed if piece.file.rpartition("-")[0] in writers)
    verify_pieces(manifest, pieces)


def verify_pieces(manifest: Manifest, pieces: Iterable[Piece]) -> None:
    _verify_files(manifest, file_spans(manifest, pieces))


def file_spans(manifest: Manifest, pieces: Iterable[Piece]) -> dict[str, list[Span]]:
    """What to hash in each file that holds one of `pieces`: they, and its header."""
    by_file: dict[str, set[Span]] = defaultdict(set)
    for piece in pieces:
        by_file[piece.file].add(Span(piece.start, piece.size, piece.hash))
    return {name: [read_header(manifest.files[name]), *sorted(by_file[name])] for name in by_file}


def read_header(file: File) -> Span:
    return Span(0, file.header_size, file.header_hash)


def check_size(path: Path, size: int) -> None:
    if (found := path.stat().st_size) != size:
        raise damaged(path.parent, f"{path.name} has {found:,} bytes instead of {size:,}")


def check_hash(path: Path, span: Span, found: str) -> None:
    if found != span.hash:
        where = f"bytes {span.start:,} to {span.start + span.size:,}"
        raise damaged(path.parent, f"{path.name} does not match its hash in {where}")


def verify_file(path: Path, size: int, file_spans: Iterable[Span]) -> None:
    # Read, not mapped: a bad sector is then an error, and not a SIGBUS on every rerun.
    buffer = memoryview(bytearray(min(size, _CHUNK)))
    with reading(path.parent, path.name), open(path, "rb", buffering=0) as stream:
        check_size(path, size)
        for span in file_spans:
            stream.seek(span.start)
            hasher, left = xxhash.xxh3_128(), span.size
            while left and (count := stream.readinto(buffer[: min(left, _CHUNK)])):
                hasher.update(buffer[:count])
                left -= count
            check_hash(path, span, hasher.hexdigest())


def _verify_files(manifest: Manifest, by_file: dict[str, list[Span]]) -> None:
    in_threads(
        lambda name: verify_file(manifest.folder / name, manifest.files[name].size, by_file[name]),
        list(by_file),
    )
