"""From values to JSON."""

from __future__ import annotations

import enum
import math
from collections import deque
from collections.abc import Iterable
from typing import Any

from steadyrun._format import _instances
from steadyrun._format._values import (
    ATOMS,
    COLLECTIONS,
    FACTORIES,
    MAPPINGS,
    TAGS,
    Json,
    Place,
    unstorable,
)

_DEPTH_LIMIT = 100
_AS_THEY_ARE = frozenset({type(None), bool, int, str})


class Encoder:
    mutable: frozenset[type] = frozenset({list, deque, set, bytearray, *MAPPINGS.values()})
    _met: dict[int, tuple[object, Json]] | None = None  # holds each value, so that its id stays its

    def encode_state(self, state: object) -> Json:
        """Like `encode`, but what is in several places and can change is labelled as one.

        Each place has it in full, so that any part of the tree can be read alone.
        """
        self._met, self._labels = {}, dict[int, str]()
        tree = self.encode(state)
        return _labelled(tree, self._labels) if self._labels else tree

    def encode(self, value: Any, place: Place = ()) -> Json:
        # Exact types only: a subclass would come back as its base.
        kind = type(value)
        if kind in _AS_THEY_ARE or (kind is float and math.isfinite(value)):
            return value
        can_change = kind in self.mutable or _instances.tag_of(kind) == "dataclass"
        if self._met is None or not can_change:
            return self._encode(kind, value, place)
        if id(value) not in self._met:
            node = self._encode(kind, value, place)
            self._met[id(value)] = value, node
            return node
        node = self._met[id(value)][1]
        # With the top-level name, so that a layer that is saved later has labels of its own.
        self._labels.setdefault(id(node), f"{place[0]}/{len(self._labels)}")
        return node

    def _encode(self, kind: type, value: Any, place: Place) -> Json:
        if len(place) > _DEPTH_LIMIT:
            raise unstorable(place[:3], "nested without end", "Does it contain itself?")
        if kind is list:
            return self._items(value, place)
        if kind is deque:
            return {"$": "deque", "maxlen": value.maxlen, "items": self._items(value, place)}
        tag = TAGS.get(kind)
        if tag in ATOMS:
            return {"$": tag, "value": ATOMS[tag][1](value)}
        if tag in COLLECTIONS:
            items = self._items(value, place)
            return {"$": tag, "items": items if kind is tuple else sorted(items, key=repr)}
        if tag in MAPPINGS:
            return self._mapping(tag, value, place)
        if tag := _instances.tag_of(kind):
            return {"$": tag, "class": _instances.name_of(kind)} | self._parts(value, place)
        return self.encode_other(value, place)

    def encode_other(self, value: object, place: Place) -> Json:
        raise unstorable(place, f"a {type(value).__module__}.{type(value).__qualname__}")

    def _items(self, values: Iterable[object], place: Place) -> list[Json]:
        return [  # the test saves a call and a place for each item, in the loop's pause
            value if type(value) in _AS_THEY_ARE else self.encode(value, (*place, index))
            for index, value in enumerate(values)
        ]

    def _parts(self, instance: object, place: Place) -> dict[str, Json]:
        if isinstance(instance, enum.Flag):  # a combination has no name
            return {"flags": instance.value}
        if isinstance(instance, enum.Enum):  # the value is only for a reader that lacks the class
            is_plain = type(instance._value_) in (bool, int, float, str)
            value = instance._value_ if is_plain else instance._name_
            return {"name": instance._name_, "value": self.encode(value)}
        fields, attributes = _instances.take_apart(instance)
        keys = range(len(fields)) if isinstance(instance, tuple) else fields
        pairs = zip(fields.items(), keys, strict=True)
        node = {"fields": {name: self.encode(item, (*place, key)) for (name, item), key in pairs}}
        return node | {"attributes": self.encode(attributes, place)} if attributes else node

    def _mapping(self, tag: str, mapping: Any, place: Place) -> Json:
        if tag == "dict" and all(type(key) is str and key != "$" for key in mapping):
            return {key: self.encode(value, (*place, key)) for key, value in mapping.items()}
        pairs = [
            [self.encode(key, (*place, key)), self.encode(value, (*place, key))]
            for key, value in mapping.items()
        ]
        node = {"$": tag, "items": pairs}
        if tag == "defaultdict":
            names = [name for name, kind in FACTORIES.items() if kind is mapping.default_factory]
            if not names:
                raise unstorable(place, f"a defaultdict of {mapping.default_factory!r}")
            node["factory"] = names[0]
        if tag == "OrderedDict" and vars(mapping):  # where a state dict keeps its layers' versions
            node["attributes"] = self.encode(vars(mapping), place)
        return node


def _labelled(node: Json, labels: dict[int, str]) -> Json:
    if type(node) is list:
        inner: Json = [_labelled(item, labels) for item in node]
    elif type(node) is dict:
        inner = {key: _labelled(item, labels) for key, item in node.items()}
    else:
        return node
    return {"$": "shared", "id": labels[id(node)], "value": inner} if id(node) in labels else inner
