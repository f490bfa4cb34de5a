"""The third stage of a save: one rank's tensors become durable safetensors files."""

from __future__ import annotations

import json
import os
import struct
from collections import deque
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch

from steadyrun._format import File, Piece, Span, digest, read_header, verify_file
from steadyrun._tensors._direct import write_past_the_cache
from steadyrun._tensors._dtypes import WRITTEN_AS
from steadyrun._tensors._memory import raw_bytes
from steadyrun._tensors._snapshot import Leaf
from steadyrun._threads import in_threads
from steadyrun.errors import CheckpointError

_FILE_BYTES = 64 * 2**20  # small enough that one file syncs while the next is written
_SMALL_BYTES = 128 * 1024  # for less, a system call or a change of thread costs more than the work


class Content(NamedTuple):
    """Leaves with equal contents are interchangeable."""

    key: str
    hash: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    whole: tuple[int, ...]  # the shape of the tensor of which this is a part


@dataclass(frozen=True)
class Written:
    path: Path
    file: File
    spans: dict[Content, Span]

    def piece(self, content: Content) -> Piece:
        return Piece(self.path.name, *self.spans[content], content.offset, content.shape)


class History:
    """The files of this rank's last two saves, from which unchanged ones can be hard-linked.

    A save links to the one before the last. So there are always two separate copies of a frozen
    tensor, and one damaged file cannot ruin the two newest checkpoints.
    """

    def __init__(self) -> None:
        self.saves: deque[list[Written]] = deque(maxlen=2)

    @property
    def donors(self) -> list[Written]:
        return self.saves[0] if len(self.saves) == 2 else []

    def unchanged(self, leaves: dict[Content, Leaf]) -> set[Content]:
        if not self.saves:
            return {content for content, leaf in leaves.items() if leaf.frozen}
        return {content for written in self.saves[-1] for content in written.spans} & set(leaves)


def hash_leaves(leaves: list[Leaf]) -> dict[Content, Leaf]:
    def hash_group(group: list[Leaf]) -> dict[str, str]:
        return {leaf.name: digest(raw_bytes(leaf.tensor)) for leaf in group}

    def content(leaf: Leaf) -> Content:
        box = tuple(leaf.tensor.shape), tuple(leaf.offset), tuple(leaf.shape)
        return Content(leaf.key, hashes[leaf.name], leaf.tensor.dtype, *box)

    hashes = hash_group([leaf for leaf in leaves if leaf.tensor.nbytes < _SMALL_BYTES])
    for found in in_threads(hash_group, _groups([x for x in leaves if x.name not in hashes])):
        hashes |= found
    return {content(leaf): leaf for leaf in leaves}


def write_leaves(
    folder: Path, stem: str, leaves: dict[Content, Leaf], history: History, spares_cores: bool
) -> list[Written]:
    """Put `leaves` into files named `stem`-N, and sync them. Syncing the folder is the caller's."""

    def path(index: int) -> Path:
        return folder / f"{stem}-{index:03d}.safetensors"

    donors = [donor for donor in history.donors if donor.spans.keys() <= leaves.keys()]
    tried = in_threads(lambda job: _link(job[1], path(job[0])), list(enumerate(donors)))
    linked = [written for written in tried if written is not None]
    done = {content for written in linked for content in written.spans}

    # Unchanged tensors get files of their own, so that a later save can link to them.
    unchanged = history.unchanged(leaves)
    todo = {content: leaf for content, leaf in leaves.items() if content not in done}
    groups = _groups([leaf for content, leaf in todo.items() if content in unchanged])
    groups += _groups([leaf for content, leaf in todo.items() if content not in unchanged])
    contents = {leaf.name: content for content, leaf in todo.items()}
    jobs = list(enumerate(groups, len(donors)))
    return linked + in_threads(
        lambda job: _write_file(path(job[0]), job[1], contents, spares_cores), jobs
    )


def _groups(leaves: list[Leaf]) -> list[list[Leaf]]:
    groups: list[list[Leaf]] = []
    size = 0
    for leaf in leaves:
        size += leaf.tensor.nbytes
        if not groups or size > _FILE_BYTES:
            groups.append([])
            size = leaf.tensor.nbytes
        groups[-1].append(leaf)
    return groups


def _link(donor: Written, path: Path) -> Written | None:
    try:
        # Rot in an old file must not be handed on to a new checkpoint.
        spans = [read_header(donor.file), *donor.spans.values()]
        verify_file(donor.path, donor.file.size, spans)
        os.link(donor.path, path)
    except (OSError, CheckpointError):
        return None
    return replace(donor, path=path)


def _write_file(
    path: Path, leaves: list[Leaf], contents: dict[str, Content], spares_cores: bool
) -> Written:
    # safetensors' own writer ignores the umask, does not sync, and takes only the dtypes it knows.
    # Its format allows no gaps, so the widest types go first to keep every tensor aligned.
    leaves = sorted(leaves, key=lambda leaf: -leaf.tensor.element_size())
    index, starts, end = {}, [], 0
    for leaf in leaves:
        tensor = leaf.tensor
        index[leaf.name] = {
            "dtype": WRITTEN_AS.get(tensor.dtype, "U8"),
            "shape": (*tensor.shape,) if tensor.dtype in WRITTEN_AS else (tensor.nbytes,),
            "data_offsets": (end, end + tensor.nbytes),
        }
        starts.append(end)
        end += tensor.nbytes
    text = json.dumps(index, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    header = struct.pack("<Q", len(text)) + text

    parts = chain([memoryview(header)], (raw_bytes(leaf.tensor) for leaf in leaves))
    if spares_cores:
        write_past_the_cache(path, parts)
    else:
        with open(path, "xb", buffering=_SMALL_BYTES) as stream:
            stream.writelines(parts)
            stream.flush()
            os.fsync(stream.fileno())

    spans = {}
    for leaf, start in zip(leaves, starts, strict=True):
        content = contents[leaf.name]
        spans[content] = Span(len(header) + start, leaf.tensor.nbytes, content.hash)
    return Written(path, File(len(header) + end, len(header), digest(header)), spans)
