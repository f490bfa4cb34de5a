"""The loaders, samplers and datasets within a loader, found without running its properties."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler, Subset

from steadyrun._data._generators import GENERATORS

_NAMES = ("dataset", "sampler", "batch_sampler", "collate_fn", "loader")
_DEPTH = 4  # of wrappers and containers around one part
_GLANCE = 4  # items of a container, which may hold millions of samples
_HEAD = 16


def parts(loader: object, without: Sequence[object] = ()) -> list[Any]:
    """The loader and what is within it, each once. A checkpoint refers to them by their order."""
    return list((_walk(loader, _named, without) | _walk(loader, _held, without)).values())


def named_parts(loader: object) -> list[Any]:
    """Those that go by torch's usual attribute names, whatever their type."""
    return list(_walk(loader, _named, ()).values())


def around(loader: DataLoader[Any], sampler: object) -> list[Any]:
    """The parts that a sampler may refer to, but that are not its own."""
    own = _walk(sampler, _named, without=named_parts(loader.dataset))
    return parts(loader.dataset, without=[loader, *own.values()])


def samplers_within(wrapper: object) -> tuple[list[Any], list[Any]]:
    """The samplers of all its DataLoaders, and what is `around` those."""
    loaders = [part for part in parts(wrapper) if isinstance(part, DataLoader)]
    pairs = [
        (one, one.sampler if one.batch_sampler is None else one.batch_sampler) for one in loaders
    ]
    others = [part for pair in pairs for part in around(*pair)]
    return [part for _, sampler in pairs for part in parts(sampler, without=others)], others


def subsets(dataset: object) -> list[list[int | None]]:
    """The first indices of each Subset within it: enough to tell one split from another."""
    found = (vars(part).get("indices", ()) for part in parts(dataset) if isinstance(part, Subset))
    return [[_plain(indices[i]) for i in range(min(len(indices), _HEAD))] for indices in found]


def epoch_setters(loader: object, without: Sequence[object] = ()) -> list[Callable[[int], object]]:
    # Inner ones first, so that a wrapper that passes on an epoch of its own has the last word.
    named = _walk(loader, _named, without)
    inner = [part for part in reversed(parts(loader, without)) if id(part) not in named]
    setters = (getattr(part, "set_epoch", None) for part in (*inner, *named.values()))
    return [setter for setter in setters if callable(setter)]


def _walk(
    root: object, within: Callable[[Any], list[Any]], without: Sequence[object]
) -> dict[int, Any]:
    found: dict[int, Any] = {}
    pending, skipped = [root], set(map(id, without))
    while pending:
        part = pending.pop()
        if part is not None and id(part) not in found and id(part) not in skipped:
            found[id(part)] = part
            pending += within(part)
    return found


def _plain(index: Any) -> int | None:
    try:
        return operator.index(index)
    except TypeError:
        return None


def _named(part: object) -> list[Any]:
    attributes = getattr(part, "__dict__", {})
    datasets = attributes.get("datasets")
    return [
        *map(attributes.get, _NAMES),
        *(datasets if isinstance(datasets, (list, tuple)) else ()),
    ]


def _held(part: object) -> list[Any]:
    values = _values(part, None if _leads_to_data(part, _DEPTH) else _GLANCE)
    return _named(part) + [value for value in values if _leads_to_data(value, _DEPTH)]


def _leads_to_data(value: object, depth: int) -> bool:
    kind = type(value)  # isinstance would ask a proxy for its __class__
    if issubclass(kind, (DataLoader, Sampler, Dataset, *GENERATORS)):
        return True
    may_wrap = depth > 0 and issubclass(kind, Iterable) and not issubclass(kind, Iterator)
    return may_wrap and any(_leads_to_data(inner, depth - 1) for inner in _values(value, _GLANCE))


def _values(owner: Any, limit: int | None) -> list[Any]:
    """Its attributes, or up to `limit` of a plain container's items."""
    if type(owner) in (list, tuple):
        return list(owner[:limit])
    if issubclass(type(owner), dict):
        return list(islice(dict.values(owner), limit))
    return list(getattr(owner, "__dict__", {}).values())
