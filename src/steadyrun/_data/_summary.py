"""A few numbers for a sample or a batch, which tell other data from the same data rounded."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from steadyrun._data._parts import attributes_of
from steadyrun._tensors import fingerprint

# For each field: a hash of what is exact in it, how far the sums may be off, and weighted sums.
Summary = list[list[Any]]

Sums = NDArray[np.float64]

_MOST_FIELDS, _MOST_VALUES, _DEPTH = 16, 2**14, 8
_FREQUENCIES = np.array([0.0, 0.7548776662, 1.3247179572, 2.1479, 2.8793852416])[:, None]
_ROLL = np.roll(np.arange(len(_FREQUENCIES)), 1)
_PLACE = re.compile(r"/.*|[A-Za-z]:\\.*|\w+://\S+")  # an absolute path, or a URL
_IMAGE = 64  # values; another decoder or resampler moves an image by a grey level here and there


def summary(data: object) -> Summary:
    fields = _items(data) or [data]
    return [_field(field) for field in (fields if len(fields) <= _MOST_FIELDS else [fields])]


def differing(one: Summary, other: Summary) -> set[int]:
    """The numbers of the fields that differ by more than rounding."""
    if len(one) != len(other):
        return {-1}
    return {
        index
        for index, (a, b) in enumerate(zip(one, other, strict=True))
        if a[0] != b[0] or math.dist(a[2:], b[2:]) > a[1] + b[1]
    }


def is_other(
    stored: Sequence[Summary], *reads: Sequence[Summary], unsteady: Sequence[int] = ()
) -> bool:
    """Whether two reads agree with each other, in a field where they differ from `stored`."""
    changed = set().union(*map(differing, stored, reads[0]))
    return bool(changed.difference(unsteady, *map(differing, *reads)))


def _field(value: object) -> list[object]:
    exact, floats, room, sums = [], [], 0.0, np.zeros(len(_FREQUENCIES))
    for leaf in _leaves(value, _DEPTH):
        if type(leaf) is float:
            floats.append(leaf)
        elif isinstance(leaf, torch.Tensor) and _is_rounded(leaf):
            exact.append(str(tuple(leaf.shape)))
            flat = leaf.flatten()[:: (leaf.numel() // _MOST_VALUES + 1) | 1].cpu().double().numpy()
            epsilon = torch.finfo(leaf.dtype).eps if leaf.is_floating_point() else 0.0
            sums, room = _added(sums, room, flat, epsilon, is_image=leaf.ndim > 1)
        else:
            exact.append(leaf)
    if floats:
        sums, room = _added(sums, room, np.array(floats[:_MOST_VALUES]), 0.0, is_image=False)
    return [fingerprint(exact), room, *sums.tolist()]


def _added(
    sums: Sums, room: float, values: Sums, epsilon: float, is_image: bool
) -> tuple[Sums, float]:
    values = np.where(np.abs(values) < 1e100, values, 0.0)
    root = math.sqrt(len(values))
    slack = max(1e-5, 2 * epsilon) * math.sqrt(np.square(values).sum()) + 1e-7 * root
    if is_image and len(values) >= _IMAGE:
        slack += 0.03 * values.std() * root
    new = np.einsum("ij,j", _weights()[:, : len(values)], values)
    new[0] /= max(root, 1)  # an error that is the same in each value would add up
    # Rolled, so that the order of the arrays counts.
    return sums[_ROLL] + new, math.hypot(room, slack)


@cache
def _weights() -> Any:
    return np.cos(_FREQUENCIES * np.arange(_MOST_VALUES))


def _is_rounded(tensor: torch.Tensor) -> bool:
    is_image = tensor.dtype == torch.uint8 and tensor.ndim > 1 and tensor.numel() >= _IMAGE
    is_odd = tensor.is_nested or tensor.is_meta or tensor.layout != torch.strided
    return not is_odd and (tensor.is_floating_point() or is_image)


def _leaves(value: object, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value.detach()
    elif hasattr(type(value), "__array_interface__"):  # a PIL image too
        array = np.asarray(value)
        is_real = array.dtype.kind in "fu" and array.dtype.isnative and array.itemsize <= 8
        yield torch.from_numpy(array.copy()) if is_real else array
    elif isinstance(value, (str, os.PathLike)):  # the data may have moved, or have a new signature
        is_place = _PLACE.fullmatch(text := str(value))
        yield os.path.basename(text.partition("?")[0]) if is_place else text
    elif isinstance(value, (int, float, bytes)):
        yield value
    elif depth:
        for item in _items(value) or attributes_of(value).values():
            yield from _leaves(item, depth - 1)


def _items(value: object) -> list[Any]:
    if isinstance(value, Mapping):  # by key: a dict built from a set has no fixed order
        return [value[key] for key in sorted(value, key=str)]
    return list(value) if isinstance(value, (list, tuple)) else []
