"""Places within nested containers, and room for the tensors that are read into them."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from steadyrun._format import Place, describe
from steadyrun._tensors import is_lazy, is_sharded


def is_record(value: object) -> bool:
    return dataclasses.is_dataclass(type(value))


def children(value: Any) -> Iterable[tuple[object, object]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, (list, tuple, deque)):
        return enumerate(value)
    names = (field.name for field in dataclasses.fields(value)) if is_record(value) else ()
    return [(name, getattr(value, name)) for name in names if hasattr(value, name)]


def find(tree: Any, place: tuple[Any, ...], default: object = None) -> Any:
    for key in place:
        is_index = isinstance(tree, (list, tuple, deque)) and isinstance(key, int)
        if key < len(tree) if is_index else isinstance(tree, dict) and key in tree:
            tree = tree[key]
        elif is_record(tree) and hasattr(tree, str(key)):
            tree = getattr(tree, str(key))
        else:
            return default
    return tree


def put(parent: Any, key: Hashable, value: object) -> None:
    if is_record(parent) and not isinstance(parent, dict):
        object.__setattr__(parent, str(key), value)  # it may be frozen
    else:
        parent[key] = value


def shaped_for(
    model: torch.Tensor, stored: torch.Tensor, *, its_layout: bool = False
) -> torch.Tensor | None:
    """Room for `stored` with the sharding and device of `model`, if they have one shape.

    `its_layout` takes the strides too: a fused kernel pairs elements by their order in memory.
    """
    if is_lazy(model) or model.shape != stored.shape or not (stored.ndim or is_sharded(model)):
        return None  # a scalar may be a step count, which belongs on the CPU
    if its_layout or is_sharded(model):
        return torch.empty_like(model, dtype=stored.dtype)
    return torch.empty_like(stored, device=model.device)


def mismatch(place: Place, stored: torch.Tensor, live: torch.Tensor) -> str | None:
    if stored.shape != live.shape:
        return f"{describe(place)} had shape {list(stored.shape)}, and now has {list(live.shape)}"
    if stored.dtype != live.dtype:
        return f"{describe(place)} was {stored.dtype}, and now is {live.dtype}"
    return None
