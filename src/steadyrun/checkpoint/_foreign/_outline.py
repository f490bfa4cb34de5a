"""An outline is a checkpoint's nested dicts and lists, with each tensor still on disk."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any

import torch

from steadyrun._nested import Tree
from steadyrun.checkpoint._foreign._pickle import Record
from steadyrun.errors import CheckpointError

Outline = Any  # as pickled, so only `children` may look into one
Weights = dict[str, Any]  # by key: tensors, read or still `Stored`, and extra state
TENSOR = "(a tensor)"  # ends the name of a `Record` that stands for one


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor that has not been read yet. Tied weights are one `Stored` under several keys."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]


def is_tensor(node: object) -> bool:
    return isinstance(node, Stored) or (isinstance(node, Record) and node.name.endswith(TENSOR))


def outline_of(state: Any, read: Callable[..., Any] | None = None) -> Any:
    """An outline of real tensors, or of placeholders that `read(*place)` turns into real ones."""
    known: dict[int, Stored] = {}

    def outline(node: Any, *place: object) -> Any:
        if isinstance(node, torch.Tensor) and not torch.nn.parameter.is_lazy(node):
            stored = Stored(
                tuple(node.shape), node.dtype, lambda: _detached(read(*place) if read else node)
            )
            return known.setdefault(id(node), stored)
        if isinstance(node, Mapping):
            return {key: outline(value, *place, key) for key, value in node.items()}
        if type(node) in (list, tuple):
            return type(node)(outline(value, *place, i) for i, value in enumerate(node))
        if read and (isinstance(node, tuple) or is_dataclass(node)):  # it may hold placeholders
            return read(*place)
        return node

    return outline(state)


def _detached(value: object) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value  # NumPy arrays stay


def children(node: object) -> Tree:
    """What a container holds, by key or index; a pickled module holds its state dict."""
    if isinstance(node, Record):
        return dict(_module_state(node)) if _is_module(node) else node.entries
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    return node if isinstance(node, dict) else {}


def _is_module(node: object) -> bool:
    state = node.state if isinstance(node, Record) else None
    return isinstance(state, dict) and {"_parameters", "_buffers", "_modules"} <= state.keys()


def _module_state(module: Record, prefix: str = "") -> Iterator[tuple[str, object]]:
    transient = module.state.get("_non_persistent_buffers_set", ())
    for name, tensor in (module.state["_parameters"] | module.state["_buffers"]).items():
        if tensor is not None and name not in transient:
            yield prefix + name, tensor
    for name, child in module.state["_modules"].items():
        if _is_module(child):
            yield from _module_state(child, f"{prefix}{name}.")


def read_all(weights: Mapping[str, Any], origin: Path) -> Weights:
    """Read an outline's tensors. Tied weights are read once, and stay tied."""
    tensors: dict[Stored, torch.Tensor] = {}

    def read(node: Any, key: str) -> Any:
        if isinstance(node, Stored):
            if node not in tensors:
                tensors[node] = node.read()
            return tensors[node]
        if isinstance(node, Record):
            raise CheckpointError(
                f"{origin}: {key!r} is a pickled {node.name}, which cannot be rebuilt safely. "
                "If you trust the file, read it with torch.load(path, weights_only=False)."
            )
        if type(node) is dict:
            return {name: read(value, key) for name, value in node.items()}
        if type(node) in (list, tuple):
            return type(node)(read(value, key) for value in node)
        return node

    return {key: read(value, key) for key, value in weights.items()}


def under(prefix: str, weights: Mapping[str, object]) -> Weights:
    return {key.removeprefix(prefix): v for key, v in weights.items() if key.startswith(prefix)}
