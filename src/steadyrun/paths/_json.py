"""Strictly valid JSON, from the values that training code has at hand."""

import dataclasses
import enum
import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any


def strict_json(data: object, indent: int | None = None) -> str:
    """The text that `write_json` writes; on one line unless `indent` is given."""
    return json.dumps(_json_value(data, "data"), indent=indent, allow_nan=False)


def _json_value(value: object, place: str) -> object:
    if isinstance(value, enum.Enum):
        return _json_value(value.value, place)
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "tolist") and type(plain := value.tolist()) is not type(value):
        return _json_value(plain, place)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return _json_object(value, place)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_json_value(item, f"{place}[{index}]") for index, item in enumerate(value)]
    raise TypeError(
        f"{place} is a {type(value).__name__}, which JSON cannot hold. Convert it to numbers, "
        "text, paths, arrays, lists or dicts."
    )


def _json_object(mapping: Mapping[Any, object], place: str) -> dict[str, object]:
    converted = {}
    for key, value in mapping.items():
        plain = _json_value(key, f"A key of {place}")
        name = plain if isinstance(plain, str) else json.dumps(plain)
        if name in converted:
            raise ValueError(f"Two keys of {place} would both be {name!r} in JSON. Rename one.")
        converted[name] = _json_value(value, f"{place}[{key!r}]")
    return converted
