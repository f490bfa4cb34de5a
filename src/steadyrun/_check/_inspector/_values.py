"""Finding the numbers in whatever a dataset or a module returns, and those that are not finite."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np
import torch

from steadyrun._check._replay._orders import INFINITY, MINUS_INFINITY, NAN
from steadyrun._tensors import local_part

_DEEPEST = 8
WORST_FIRST = (NAN, INFINITY, MINUS_INFINITY)


def tensors_in(
    value: object, path: str = "", *, objects: bool = False, depth: int = _DEEPEST
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each with its place, as in `['x'][0]`. With `objects`, also within any class's instances."""
    parts: list[tuple[str, object]] = []
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, (float, np.ndarray, np.inexact)):
        with suppress(TypeError):  # text, or objects
            yield path, torch.from_numpy(np.array(value))
    elif isinstance(value, Mapping):
        parts = [(f"[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, (list, tuple)):
        parts = [(f"[{i}]", item) for i, item in enumerate(value) if type(item) is not int]
    elif dataclasses.is_dataclass(value):
        parts = [(f".{f.name}", getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    elif objects and not callable(value):
        parts = [(f".{name}", item) for name, item in getattr(value, "__dict__", {}).items()]
    for name, item in parts if depth else ():
        yield from tensors_in(item, path + name, objects=objects, depth=depth - 1)


def numbers(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's values, as a plain tensor that any reduction takes."""
    values = local_part(tensor)
    if values.is_nested:
        values = torch.cat([part.flatten() for part in values.unbind()])
    elif values.layout != torch.strided:
        values = values.to_sparse().coalesce().values()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return values.half() if values.is_floating_point() and values.element_size() == 1 else values


def flaw_of(tensor: torch.Tensor) -> str | None:
    """The worst value that is not finite. This waits for the device."""
    if tensor.is_floating_point() or tensor.is_complex():
        with suppress(RuntimeError):  # it is empty, or has no values to read, as within vmap
            return flaw_between(*(end.item() for end in torch.aminmax(numbers(tensor))))
    return None


def flaw_between(lowest: float, highest: float) -> str | None:
    if math.isnan(highest):
        return NAN
    return INFINITY if highest == math.inf else MINUS_INFINITY if lowest == -math.inf else None


def flaw_in(value: object, *, objects: bool = False) -> str | None:
    found = {flaw_of(tensor) for _, tensor in tensors_in(value, objects=objects)}
    return next((flaw for flaw in WORST_FIRST if flaw in found), None)
