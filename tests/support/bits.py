"""Comparisons that allow no difference at all: not of type, order, layout or one bit."""

import hashlib
from collections import deque
from pathlib import Path

import numpy as np
import torch

import steadyrun as sr


def bits(value):
    """Plain data that is equal for two values only if they are identical."""
    if isinstance(value, torch.Tensor):
        if value.is_sparse:
            return "sparse", value.is_coalesced(), bits(value._indices()), bits(value._values())
        data = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
        return value.dtype, tuple(value.shape), _hash(data.flatten().view(torch.uint8).numpy())
    if isinstance(value, (np.ndarray, np.generic)):
        return type(value), value.dtype, value.shape, _hash(value.tobytes())
    if isinstance(value, dict):
        return type(value), [(bits(key), bits(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple, deque)):
        return type(value), [bits(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return type(value), sorted(map(repr, value))
    return type(value), repr(value)


def _hash(data):
    return hashlib.sha1(data).hexdigest()


def outcome(run_dir):
    """A run's tracked state at its last checkpoint, and its metrics."""
    state = sr.checkpoint.load(sr.checkpoint.find(run_dir))
    tracked = {name: bits(v) for name, v in state.items() if not name.startswith("steadyrun.")}
    return tracked | {"metrics.jsonl": (Path(run_dir) / "metrics.jsonl").read_text()}


def contents(folder):
    """Every file below `folder`, to show that nothing was harmed."""
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): _hash(path.read_bytes()) for path in files}


def flip_bit(path, position=-1):
    data = bytearray(Path(path).read_bytes())
    data[position] ^= 1
    Path(path).write_bytes(data)


def leaks(folder, text):
    """The paths beneath `folder` that have `text` in their name or their bytes."""
    return [
        path
        for path in folder.rglob("*")
        if text in path.name or (path.is_file() and text.encode() in path.read_bytes())
    ]
