"""Python values as strict JSON, each coming back as its own type.

What JSON lacks is an object with a "$" tag. Only the types listed here are ever built from a
file, so reading one runs no code of its choosing.
"""

from __future__ import annotations

import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from steadyrun import paths
from steadyrun.config import Config
from steadyrun.errors import StateError

Place = tuple[Hashable, ...]  # the keys and indexes that lead to a value
Json = Any

_DEPTH_LIMIT = 100
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {
    "dict": dict,
    "OrderedDict": OrderedDict,
    "Counter": Counter,
    "defaultdict": defaultdict,
    "Config": Config,
}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, str, list, dict, set)}
_FACTORIES["None"] = None
# tag: (type, to JSON, from JSON)
_ATOMS: dict[str, tuple[type, Callable[[Any], Json], Callable[[Json], object]]] = {
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "bytearray": (bytearray, bytearray.hex, bytearray.fromhex),
    "range": (range, lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    "Fraction": (Fraction, lambda f: [f.numerator, f.denominator], lambda p: Fraction(p[0], p[1])),
    "Decimal": (Decimal, str, Decimal),
    "date": (date, date.isoformat, date.fromisoformat),
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "timedelta": (
        timedelta,
        lambda t: [t.days, t.seconds, t.microseconds],
        lambda p: timedelta(*p),
    ),
    "Path": (type(Path()), PurePath.as_posix, Path),
    "PurePosixPath": (PurePosixPath, str, PurePosixPath),
    "steadyrun.Path": (type(paths.Path()), PurePath.as_posix, paths.Path),
}
_TAGS = {kind: tag for tag, kind in (_COLLECTIONS | _MAPPINGS).items()}
_TAGS |= {kind: tag for tag, (kind, _, _) in _ATOMS.items()}


def describe(place: Place) -> str:
    """A place as it is written in code: `opt['state'][0]`."""
    return f"{place[0]}{''.join(f'[{key!r}]' for key in place[1:])}" if place else "The state"


def unstorable(place: Place, what: str, repair: str = "") -> StateError:
    repair = repair or (
        "Keep it as tensors, arrays, numbers, text and built-in containers; or track it under "
        "a name of its own, converted by sr.state(get, set) if it has no state_dict()."
    )
    return StateError(f"{describe(place)} is {what}, which a checkpoint cannot hold. {repair}")


class Encoder:
    def encode(self, value: Any, place: Place = ()) -> Json:
        # Exact types only: a subclass would come back as its base.
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if len(place) > _DEPTH_LIMIT:
            raise unstorable(place[:3], "nested without end", "Does it contain itself?")
        if kind is list:
            return self._items(value, place)
        if kind is deque:
            return {"$": "deque", "maxlen": value.maxlen, "items": self._items(value, place)}
        tag = _TAGS.get(kind)
        if tag in _ATOMS:
            return {"$": tag, "value": _ATOMS[tag][1](value)}
        if tag in _COLLECTIONS:
            items = self._items(value, place)
            return {"$": tag, "items": items if kind is tuple else sorted(items, key=repr)}
        if tag in _MAPPINGS:
            return self._mapping(tag, value, place)
        return self.encode_other(value, place)

    def encode_other(self, value: Any, place: Place) -> Json:
        raise unstorable(place, f"a {type(value).__module__}.{type(value).__qualname__}")

    def _items(self, values: Iterable[Any], place: Place) -> list[Json]:
        return [self.encode(value, (*place, index)) for index, value in enumerate(values)]

    def _mapping(self, tag: str, mapping: Any, place: Place) -> Json:
        if tag == "dict" and all(type(key) is str and key != "$" for key in mapping):
            return {key: self.encode(value, (*place, key)) for key, value in mapping.items()}
        pairs = [
            [self.encode(key, (*place, key)), self.encode(value, (*place, key))]
            for key, value in mapping.items()
        ]
        node = {"$": tag, "items": pairs}
        if tag == "defaultdict":
            names = [name for name, kind in _FACTORIES.items() if kind is mapping.default_factory]
            if not names:
                raise unstorable(place, f"a defaultdict of {mapping.default_factory!r}")
            node["factory"] = names[0]
        if tag == "OrderedDict" and vars(mapping):  # where a state dict keeps its layers' versions
            node["attributes"] = self.encode(vars(mapping), place)
        return node


class Decoder:
    def decode(self, node: Json, place: Place = ()) -> Any:
        if type(node) is list:
            return self._items(node, place)
        if type(node) is not dict:
            return node
        tag = node.get("$")
        if tag is None:
            return {key: self.decode(item, (*place, key)) for key, item in node.items()}
        if tag in _ATOMS:
            return _ATOMS[tag][2](node["value"])
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](self._items(node["items"], place))
        if tag == "deque":
            return deque(self._items(node["items"], place), node["maxlen"])
        if tag in _MAPPINGS:
            return self._mapping(tag, node, place)
        return self.decode_other(node, place)

    def decode_other(self, node: Json, place: Place) -> Any:
        raise ValueError(f"unknown tag {node['$']!r}")

    def children(self, node: Json) -> dict[Hashable, Json]:
        """The items of an encoded container, still encoded."""
        if type(node) is not dict:
            return dict(enumerate(node)) if type(node) is list else {}
        if "$" not in node:
            return node
        if node["$"] in _MAPPINGS:
            return {self.decode(key): item for key, item in node["items"]}
        return dict(enumerate(node.get("items", ())))

    def _items(self, nodes: Json, place: Place) -> list[Any]:
        if type(nodes) is not list:  # a range, say, of which a few bytes would fill the memory
            raise ValueError("a container's items are not a list")
        return [self.decode(item, (*place, index)) for index, item in enumerate(nodes)]

    def _mapping(self, tag: str, node: Json, place: Place) -> Any:
        mapping = _MAPPINGS[tag]()
        for key, item in self.children(node).items():
            mapping[key] = self.decode(item, (*place, key))
        if tag == "defaultdict":
            mapping.default_factory = _FACTORIES[node["factory"]]
        if tag == "OrderedDict":
            vars(mapping).update(self.decode(node.get("attributes", {}), place))
        return mapping
