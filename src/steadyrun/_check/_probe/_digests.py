"""A value's parts by name, each as a short text, so that a difference can be pointed at."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping

from steadyrun._check._orders import Digests
from steadyrun._tensors import fingerprint

_NAMED_DEPTH = 3  # as in opt['state'][0]['exp_avg']
_NAMED_ITEMS, _NAMED_KEYS = 32, 5000  # a longer list or dict gets one hash for all


def by_key(value: object, *, glance: bool = False) -> Digests:
    """A digest for each part of `value`, under a key such as `['state'][0]`."""
    return dict(_parts(value, "", _NAMED_DEPTH, glance))


def _parts(value: object, key: str, depth: int, glance: bool) -> Iterator[tuple[str, str]]:
    if depth and isinstance(value, Mapping) and 0 < len(value) <= _NAMED_KEYS:
        for name, item in value.items():
            label = repr(name) if isinstance(name, (str, int)) else fingerprint(name)
            yield from _parts(item, f"{key}[{label}]", depth - 1, glance)
    elif depth and isinstance(value, (list, tuple, deque)) and 0 < len(value) <= _NAMED_ITEMS:
        for index, item in enumerate(value):
            yield from _parts(item, f"{key}[{index}]", depth - 1, glance)
    else:
        yield key, fingerprint(value, glance=glance)
