"""The safetensors format. Its library maps the file, so the header is read here instead."""

import json
import math
from typing import Any

import torch

from steadyrun._tensors import READ_AS
from steadyrun.checkpoint._foreign._files import Span, parsing
from steadyrun.checkpoint._foreign._outline import Stored
from steadyrun.errors import CheckpointError


def read_safetensors(file: Span) -> dict[str, Stored]:
    with file.open() as stream, parsing(file.path, "its header"):
        size = file.part(8, int.from_bytes(stream.read(8), "little")).size
        header = json.loads(stream.read(size))
        notes = header.pop("__metadata__", None) or {}
        data = file.part(8 + size, file.size - 8 - size)
        data.part(0, max((entry["data_offsets"][1] for entry in header.values()), default=0))
        tensors = {key: _stored(key, entry, data) for key, entry in header.items()}
        return tensors | dropped_ties(notes, tensors)


def dropped_ties(notes: dict[str, Any], tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Writers keep one of each set of tied weights, and some note the others as `dropped: kept`."""
    return {
        dropped: tensors[kept]
        for dropped, kept in notes.items()
        if isinstance(kept, str) and kept in tensors and dropped not in tensors
    }


def _stored(key: str, entry: dict[str, Any], data: Span) -> Stored:
    if entry["dtype"] not in READ_AS:
        raise CheckpointError(
            f"{data.path}: {key!r} has the dtype {entry['dtype']!r}, which steadyrun cannot read. "
            "Try safetensors.torch.load_file."
        )
    dtype, shape = READ_AS[entry["dtype"]], tuple(torch.Size(entry["shape"]))
    start, end = entry["data_offsets"]
    if min(shape, default=0) < 0 or end - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{key!r} has {end - start} bytes for the shape {shape}")
    span = data.part(start, end - start)
    if not span.size:
        return Stored(shape, dtype, lambda: torch.empty(shape, dtype=dtype, device="cpu"))
    return Stored(shape, dtype, lambda: span.read().view(dtype).reshape(shape))
