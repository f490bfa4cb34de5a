"""The plain data that a tagged YAML value stands for. Nothing is imported or called."""

from __future__ import annotations

import base64
import re
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from steadyrun.config._scalars import BOOLEANS, Verbatim, is_special, read_word

STANDARD = "tag:yaml.org,2002:"
_ARRAY = re.compile(
    r"numpy\._?core\.multiarray\.(scalar|_reconstruct)|torch\._utils\._rebuild_(tensor_v2|parameter)"
)


def untag(tag: str, value: object) -> object:
    """`value` is a scalar's text, a list or a dict. A ValueError says why it cannot be read."""
    if tag.startswith("!") and isinstance(value, dict):
        return value  # another tool's class, with its fields
    shown = tag.replace(STANDARD, "!!")
    kind, _, name = tag.removeprefix(STANDARD).removeprefix("python/").partition(":")
    try:
        match kind, value:
            case "str" | "unicode", str():
                return Verbatim(value) if is_special(value) else value
            case "int" | "long", str():
                return number if type(number := read_word(value)) is int else int(value)
            case "float", str():
                return number if type(number := read_word(value)) is float else float(value)
            case "bool", str():
                return BOOLEANS[value.lower()]
            case "null" | "none", str():
                return None
            case "binary" | "bytes", str():
                return base64.b64decode(value)
            case "name" | "module", str():
                return name
            case ("timestamp" | "complex", str()) | ("seq" | "list" | "tuple", list()):
                return value
            case "map" | "dict", dict():
                return value
            case "set", dict():
                return list(value)
            case "omap" | "pairs", list():
                return [list(pair) for item in value for pair in item.items()]
            case "object/apply", _ if _ARRAY.fullmatch(name):
                return _array(name, value)
            case "object" | "object/apply" | "object/new", _:
                return _object(kind, name, value)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
        raise ValueError(f"the value does not fit its tag {shown}. Correct either.") from None
    raise ValueError(
        f"the tag {shown} cannot be read here. Remove it, or put text that starts with ! in "
        "quotes. To include a file, use `_base_`."
    )


def _array(name: str, value: Any) -> object:
    from steadyrun.config._arrays import read_array, read_tensor  # which imports NumPy

    if name.endswith("scalar"):
        return read_array([], value[0], False, value[1])
    if name.endswith("_reconstruct"):
        return read_array(*value["state"][1:])
    return value[0] if name.endswith("parameter") else read_tensor(*value[:4])


def _object(kind: str, name: str, value: Any) -> object:
    """An object's fields or, failing that, the arguments that it would be built from."""
    if isinstance(value, dict):
        if kind == "object":
            return value
        for part in ("dictitems", "listitems", "kwds"):
            if part in value:
                return value[part]
        if name == "numpy.dtype":
            return value["state"][1] + value["args"][0]  # byte order and type, as in "<f8"
        if not value.get("args"):
            return value.get("state", value)
        if "state" in value and not name.endswith("Path"):
            return value
        value = value["args"]
    arguments = value if isinstance(value, list) else [value]
    if name.endswith("Path"):
        flavour = PureWindowsPath if name.endswith("WindowsPath") else PurePosixPath
        return str(flavour(*(str(part) if type(part) is int else part for part in arguments)))
    if name == "collections.OrderedDict":
        return dict(*arguments)
    return arguments[0] if len(arguments) == 1 else arguments
