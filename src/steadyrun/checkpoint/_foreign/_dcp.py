"""Folders from `torch.distributed.checkpoint`, whose own reader unpickles `.metadata` freely."""

import functools
from pathlib import Path

import numpy as np
import torch

from steadyrun._nested import Tree
from steadyrun.checkpoint._foreign._files import Span, damaged, parsing, shard_path
from steadyrun.checkpoint._foreign._layout import DCP_METADATA
from steadyrun.checkpoint._foreign._outline import Stored
from steadyrun.checkpoint._foreign._pickle import Record, unpickle
from steadyrun.checkpoint._foreign._torch_file import dtype_of, read_zip
from steadyrun.errors import CheckpointError

_Chunk = tuple[tuple[slice, ...], Span]  # where it goes in the tensor, and where it is on disk


def read_dcp(folder: Path) -> Tree:
    """The outline of the state that was saved. Of its other values, only extra state is read."""
    index = folder / DCP_METADATA
    with index.open("rb") as stream, parsing(index, "its pickle"):
        metadata = unpickle(stream, {}).state
        places = _places(index, metadata["storage_data"])
        paths = metadata.get("planner_data") or {}
        outline: Tree = {}
        for key, entry in metadata["state_dict_metadata"].items():
            *parents, last = paths.get(key, (key,))
            node = outline
            for parent in parents:
                node = node.setdefault(parent, {})
            if entry.name.endswith(".TensorStorageMetadata"):
                node[last] = _stored(index, key, entry, places)
            else:
                node[last] = read_zip(places[key, None]) if "_extra_state" in key else None
        return outline


def _places(index: Path, storage: dict[Record, Record]) -> dict[tuple[str, object], Span]:
    """Where each chunk is, by its tensor's key and its offsets."""
    shard = functools.cache(lambda name: Span.whole(shard_path(index, name)))
    places = {}
    for chunk, place in ((key.state, value.state) for key, value in storage.items()):
        if transforms := place.get("transform_descriptors"):
            raise CheckpointError(
                f"{index.parent} was written through {transforms}, which steadyrun cannot undo. If "
                "you trust it, convert it with torch.distributed.checkpoint.format_utils."
            )
        span = shard(place["relative_path"]).part(place["offset"], place["length"])
        places[chunk["fqn"], chunk.get("offset")] = span
    return places


def _stored(index: Path, key: str, entry: Record, places: dict[tuple[str, object], Span]) -> Stored:
    shape, properties = entry.state["size"], entry.state["properties"].state
    dtype = dtype_of(properties["dtype"] if isinstance(properties, dict) else properties[0])
    chunks: list[_Chunk] = []
    for chunk in (record.state for record in entry.state["chunks"]):
        if 0 not in chunk["sizes"]:
            extents = zip(chunk["offsets"], chunk["sizes"], strict=True)
            box = tuple(slice(start, start + size) for start, size in extents)
            chunks.append((box, places[key, chunk["offsets"]]))
    if not _covers([box for box, _ in chunks], shape):
        raise damaged(index.parent, f"is incomplete: its shards do not cover {key!r}")
    return Stored(shape, dtype, functools.partial(_assemble, chunks, shape, dtype))


def _covers(boxes: list[tuple[slice, ...]], shape: tuple[int, ...]) -> bool:
    """Cut the tensor along every edge of a box, and see that each cell lies in some box."""
    edges = [
        sorted({0, size, *(edge for box in boxes for edge in (box[axis].start, box[axis].stop))})
        for axis, size in enumerate(shape)
    ]
    covered = np.zeros([len(cuts) - 1 for cuts in edges], dtype=bool)
    for box in boxes:
        cells = zip(edges, box, strict=True)
        covered[tuple(slice(cuts.index(s.start), cuts.index(s.stop)) for cuts, s in cells)] = True
    return bool(covered.all())


def _assemble(chunks: list[_Chunk], shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    whole = torch.empty(shape, dtype=dtype, device="cpu")
    for box, span in chunks:
        piece = read_zip(span)
        if not isinstance(piece, Stored) or piece.shape != whole[box].shape:
            raise damaged(span.path, f"does not hold what {DCP_METADATA} lists")
        if piece.shape == shape:
            return piece.read()  # `whole` is untouched so far, and has cost no memory
        whole[box] = piece.read()
    return whole
