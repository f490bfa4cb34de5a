"""From JSON back to values."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from steadyrun._format import _instances
from steadyrun._format._values import (
    ATOMS,
    COLLECTIONS,
    FACTORIES,
    MAPPINGS,
    Json,
    Place,
    describe,
)
from steadyrun.errors import ChangeError


@dataclass
class Shared:
    """What several places hold in common. Reads that are given the same one stay linked."""

    values: dict[str, Any] = field(default_factory=dict)  # by label
    tensors: dict[str, Any] = field(default_factory=dict)  # by key
    # Where a live object stands for a label. These get a copy, for the caller to fill it from.
    homes: set[Place] = field(default_factory=set)


class Decoder:
    def __init__(self, *, lenient: bool = False, shared: Shared | None = None) -> None:
        """A `lenient` one gives plain data for an instance whose class is not loaded."""
        self._lenient, self._shared = lenient, shared or Shared()
        self._classes: dict[tuple[str, ...], type[Any] | None] = {}

    def decode(self, node: Json, place: Place = ()) -> Any:
        if type(node) is list:
            return self._items(node, place)
        if type(node) is not dict:
            return node
        tag = node.get("$")
        if tag is None:
            return {key: self.decode(item, (*place, key)) for key, item in node.items()}
        if tag in ATOMS:
            return ATOMS[tag][2](node["value"])
        if tag in COLLECTIONS:
            items = self._items(node["items"], place)
            return COLLECTIONS[tag](items if tag == "tuple" else map(_hashable, items))
        if tag == "deque":
            return deque(self._items(node["items"], place), node["maxlen"])
        if tag in MAPPINGS:
            return self._mapping(tag, node, place)
        if tag in _instances.TAGS:
            return self._instance(tag, node, place)
        if tag == "shared":
            if place in self._shared.homes:
                return self.decode(node["value"], place)
            if node["id"] not in self._shared.values:
                self._shared.values[node["id"]] = self.decode(node["value"], place)
            return self._shared.values[node["id"]]
        return self.decode_other(node, place)

    def decode_other(self, node: Json, place: Place) -> Any:
        raise ValueError(f"unknown tag {node['$']!r}")

    def children(self, node: Json) -> dict[Hashable, Json]:
        """The items of an encoded container, still encoded."""
        if type(node) is not dict:
            return dict(enumerate(node)) if type(node) is list else {}
        if "$" not in node:
            return node
        if node["$"] in MAPPINGS:
            return {_hashable(self.decode(key)): item for key, item in node["items"]}
        if node["$"] == "shared":
            return self.children(node["value"])
        if node["$"] == "namedtuple":
            return dict(enumerate(node["fields"].values()))
        if node["$"] == "dataclass":
            return {**node["fields"], **self.children(node.get("attributes"))}
        return dict(enumerate(node.get("items", ())))

    def _items(self, nodes: Json, place: Place) -> list[object]:
        if type(nodes) is not list:  # a range, say, of which a few bytes would fill the memory
            raise ValueError("a container's items are not a list")
        return [self.decode(item, (*place, index)) for index, item in enumerate(nodes)]

    def _instance(self, tag: str, node: Json, place: Place) -> object:
        parts: Json = node["fields"] if tag != "enum" else [] if "flags" in node else [node["name"]]
        if (key := (tag, node["class"], *parts)) not in self._classes:
            self._classes[key] = _instances.find_class(tag, node["class"], parts)
        cls = self._classes[key]
        if cls is None and not self._lenient:
            module, _, name = node["class"].partition(":")
            raise ChangeError(
                f"{describe(place)} was stored as the {tag} {name} of the module {module}, with "
                f"{', '.join(parts) or 'no names'}, and no such class is loaded. Define or import "
                "it before the loop, as it was. If it has moved, keep it under its old name too."
            )
        if "flags" in node:
            return cls(int(node["flags"])) if cls else node["flags"]
        if tag == "enum":
            return cls.__members__[node["name"]] if cls else self.decode(node["value"])
        pairs = zip(parts.items(), range(len(parts)) if tag == "namedtuple" else parts, strict=True)
        fields = {name: self.decode(item, (*place, key)) for (name, item), key in pairs}
        attributes = self.decode(node.get("attributes", {}), place)
        if cls is None:
            return tuple(fields.values()) if tag == "namedtuple" else fields | attributes
        return _instances.put_together(cls, fields, attributes)

    def _mapping(self, tag: str, node: Json, place: Place) -> object:
        mapping = MAPPINGS[tag]()
        for key, item in self.children(node).items():
            mapping[key] = self.decode(item, (*place, key))
        if tag == "defaultdict":
            mapping.default_factory = FACTORIES[node["factory"]]
        if tag == "OrderedDict":
            vars(mapping).update(self.decode(node.get("attributes", {}), place))
        return mapping


def _hashable(key: Any) -> object:
    """For a frozen dataclass that was read as a dict."""
    if type(key) in (dict, tuple):
        return tuple(map(_hashable, key.items() if type(key) is dict else key))
    return key
