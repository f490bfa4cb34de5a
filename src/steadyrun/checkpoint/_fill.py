"""Copy stored pieces into tensors, whichever way either side is sharded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from steadyrun.checkpoint._manifest import Entry, Piece, damaged, reading
from steadyrun.checkpoint._memory import is_raw, local_part, raw_bytes
from steadyrun.checkpoint._threads import in_threads


class Transfer(NamedTuple):
    """The box that a stored piece and a destination have in common."""

    piece: Piece
    source: tuple[slice, ...]  # within the piece
    destination: torch.Tensor  # a view of just that box

    @property
    def start(self) -> int:
        """Where in the file the box's first row begins."""
        if not self.source:
            return self.piece.start
        return self.piece.start + int(self.source[0].start) * self.piece.size // self.piece.shape[0]

    @property
    def is_direct(self) -> bool:
        whole_rows = list(self.destination.shape[1:]) == self.piece.shape[1:]
        return whole_rows and is_raw(self.destination)


def transfers(entry: Entry, destination: torch.Tensor) -> list[Transfer]:
    local, offset = local_part(destination)
    found = []
    for piece in entry.pieces:
        source, target = [], []
        for corner, length, start, size in zip(
            piece.offset, piece.shape, offset, local.shape, strict=True
        ):
            low, high = max(corner, start), min(corner + length, start + size)
            source.append(slice(low - corner, high - corner))
            target.append(slice(low - start, high - start))
        if all(part.start < part.stop for part in source):
            found.append(Transfer(piece, tuple(source), local[tuple(target)]))
    return found


def fill(folder: Path, todo: list[Transfer]) -> None:
    direct = defaultdict(list)
    for transfer in todo:
        if transfer.is_direct:
            direct[transfer.piece.file].append((transfer.start, transfer.destination))
            continue
        # One at a time and on this thread: it needs a temporary, and perhaps the device's stream.
        shape = [*transfer.destination.shape[:1], *transfer.piece.shape[1:]]
        rows = torch.empty(shape, dtype=transfer.destination.dtype, device="cpu")
        _read(folder, transfer.piece.file, [(transfer.start, rows)])
        transfer.destination.copy_(rows[(slice(None), *transfer.source[1:])] if shape else rows)
    in_threads(lambda name: _read(folder, name, direct[name]), list(direct))


def _read(folder: Path, name: str, reads: Iterable[tuple[int, torch.Tensor]]) -> None:
    with reading(folder, name), open(folder / name, "rb", buffering=0) as stream:
        for start, tensor in reads:
            stream.seek(start)
            rest = raw_bytes(tensor)
            while rest:
                if not (count := stream.readinto(rest)):
                    raise damaged(folder, f"{name} was cut short while it was being read")
                rest = rest[count:]
