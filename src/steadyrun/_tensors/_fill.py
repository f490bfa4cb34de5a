"""Copy stored pieces into tensors, whichever way either side is sharded."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from steadyrun._format import Entry, Piece, damaged, reading
from steadyrun._tensors._memory import blocks, is_raw, raw_bytes, wait_for_gpus
from steadyrun._threads import in_threads

_BUFFER_BYTES = 8 * 2**20  # for each thread, where bytes cannot be read straight into place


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
        whole_rows = self.destination.shape[1:] == self.piece.shape[1:]
        return whole_rows and is_raw(self.destination)


def transfers(entry: Entry, destination: torch.Tensor) -> list[Transfer]:
    found = []
    for (local, offset), piece in product(blocks(destination), entry.pieces):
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
    by_file = defaultdict(list)
    for transfer in todo:
        by_file[transfer.piece.file].append(transfer)
    destinations = [transfer.destination for transfer in todo]
    wait_for_gpus(destinations)
    if all(tensor.is_cpu or tensor.is_cuda for tensor in destinations):
        in_threads(lambda name: _fill_from(folder / name, by_file[name]), list(by_file))
    else:  # other accelerators, such as MPS, are not safe to use from several threads
        for name in by_file:
            _fill_from(folder / name, by_file[name])


def _fill_from(path: Path, todo: list[Transfer]) -> None:
    with reading(path.parent, path.name), open(path, "rb", buffering=0) as stream:

        def read_into(tensor: torch.Tensor) -> None:
            rest = raw_bytes(tensor)
            while rest:
                if not (count := stream.readinto(rest)):
                    raise damaged(path.parent, f"{path.name} was cut short while it was being read")
                rest = rest[count:]

        for transfer in todo:
            stream.seek(transfer.start)
            if transfer.is_direct:
                read_into(transfer.destination)
            else:
                _copy_by_rows(transfer, read_into)


@torch.inference_mode()  # the caller's mode does not reach a thread, and this allows any tensor
def _copy_by_rows(transfer: Transfer, read_into: Callable[[torch.Tensor], None]) -> None:
    piece, source, destination = transfer
    row_bytes = math.prod(piece.shape[1:]) * destination.element_size()
    for part in torch.atleast_1d(destination).split(max(_BUFFER_BYTES // row_bytes, 1)):
        shape = [len(part), *piece.shape[1:]]
        rows = torch.empty(shape, dtype=part.dtype, device="cpu", pin_memory=part.is_cuda)
        read_into(rows)
        # torch refuses to write to an expanded tensor, whose entries share their memory.
        once = tuple(slice(None) if stride else slice(1) for stride in part.stride())
        part[once].copy_(rows[(slice(None), *source[1:])][once])
