"""Small jobs on lists, arrays and tensors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsIndex, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from steadyrun._numbers import whole_number

__all__ = [
    "EndlessList",
    "as_list",
    "coalesce",
    "concat",
    "equal",
    "find_consecutive_runs",
    "find_first",
]

T = TypeVar("T")


def find_consecutive_runs(
    x: object, min_len: int = 1
) -> tuple[list[NDArray[Any]], NDArray[np.intp], NDArray[np.intp]]:
    """The stretches of `x` that rise by 1 and have at least `min_len` items.

    Returns each one's values, the indices at which they start, and their lengths.

    >>> values, starts, lengths = find_consecutive_runs([1, 2, 3, 7, 8, 10])
    >>> [run.tolist() for run in values], starts.tolist(), lengths.tolist()
    ([[1, 2, 3], [7, 8], [10]], [0, 3, 5], [3, 2, 1])
    """
    array = _as_array(x)
    if array.ndim != 1:
        raise ValueError(f"x must have one dimension, but has the shape {array.shape}.")
    if array.dtype.kind not in "iuf":
        raise TypeError(f"x must hold numbers, but holds {array.dtype}. For a mask, pass indices.")
    continues = np.zeros(len(array), dtype=bool)
    with np.errstate(invalid="ignore"):
        # In uint8, 0 - 255 is 1 as well.
        continues[1:] = (array[1:] > array[:-1]) & (np.diff(array) == 1)
    starts = np.flatnonzero(~continues)
    lengths = np.diff(starts, append=len(array))
    kept = lengths >= whole_number("min_len", min_len)
    starts, lengths = starts[kept], lengths[kept]
    return [array[i : i + n] for i, n in zip(starts, lengths, strict=True)], starts, lengths


def equal(a: object, b: object, sort: bool = False) -> bool:
    """Whether two lists, arrays or tensors have the same shape and values.

    `sort` ignores the order along the first dimension. None and NaN equal nothing.

    >>> equal([[1, 2], [3, 4]], np.array([[3, 4], [1, 2]]), sort=True), equal(None, None)
    (True, False)
    """
    if hasattr(a, "shape") and hasattr(b, "shape"):
        if tuple(a.shape) != tuple(b.shape):
            return False
        a, b = _as_array(a), _as_array(b)
        if not (sort or a.dtype.hasobject or b.dtype.hasobject):
            return np.array_equal(a, b)
    a, b = _nested_lists(a), _nested_lists(b)
    if sort and isinstance(a, list) and isinstance(b, list):
        try:
            a, b = sorted(a), sorted(b)
        except TypeError:  # items with no order, such as None, or text among numbers
            return len(a) == len(b) and all(a.count(x) == b.count(x) for x in a)
    return bool(a == b)


def _as_array(x: Any) -> NDArray[Any]:
    if hasattr(x, "detach"):
        narrow = x.is_floating_point() and x.element_size() < 4  # NumPy has no bf16
        x = (x.float() if narrow else x).numpy(force=True)
    return np.asarray(x)


def _nested_lists(x: object) -> object:
    if isinstance(x, np.ndarray) and x.dtype.hasobject:
        return _nested_lists(x.tolist())  # its items may be arrays
    if hasattr(x, "tolist"):
        return x.tolist()
    if isinstance(x, Sequence) and not isinstance(x, str | bytes):
        return [_nested_lists(item) for item in x]
    return object() if x is None or x != x else x  # a list would take it for equal to itself


def concat(lists: Iterable[Iterable[T]]) -> list[T]:
    """Join lists into one. Only one level is flattened.

    >>> concat([[1, 2], [], [[3]]])
    [1, 2, [3]]
    """
    joined: list[T] = []
    for index, items in enumerate(lists):
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise TypeError(f"Item {index} must be a list, but is {items!r}. See as_list.")
        joined.extend(items)
    return joined


def as_list(x: list[T] | T) -> list[T]:
    """`x` itself if it is a list, and `[x]` otherwise, also for a tuple or None.

    >>> as_list([1, 2]), as_list("ab"), as_list((1, 2))
    ([1, 2], ['ab'], [(1, 2)])
    """
    return x if isinstance(x, list) else [x]


@overload
def coalesce(*values: T | None, default: T) -> T: ...
@overload
def coalesce(*values: T | None, default: None = None) -> T | None: ...
def coalesce(*values: T | None, default: T | None = None) -> T | None:
    """The first value that is not None, or else `default`.

    >>> coalesce(None, 0, 5)
    0
    """
    return next((value for value in values if value is not None), default)


def find_first(predicate: Callable[[T], object], items: Iterable[T]) -> T | None:
    """The first item for which `predicate` is true, or None.

    >>> find_first(str.isupper, ["a", "B", "C"])
    'B'
    """
    return next(filter(predicate, items), None)


class EndlessList(list[T]):
    """A list in which an index past the end gives item 0. All else, slices too, is as usual.

    >>> sizes = EndlessList([64, 32])
    >>> sizes[1], sizes[7], sizes[1:7]
    (32, 64, [32])
    """

    @overload
    def __getitem__(self, index: SupportsIndex, /) -> T: ...
    @overload
    def __getitem__(self, index: slice, /) -> list[T]: ...
    def __getitem__(self, index: SupportsIndex | slice, /) -> T | list[T]:
        if isinstance(index, SupportsIndex) and index.__index__() >= len(self):
            index = 0
        return super().__getitem__(index)
