"""Python values as strict JSON, each coming back as its own type.

What JSON lacks is an object with a "$" tag. Only the types listed here and in `_instances` are
ever built from a file, so reading one runs no code of its choosing.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable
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

COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
MAPPINGS: dict[str, type] = {
    "dict": dict,
    "OrderedDict": OrderedDict,
    "Counter": Counter,
    "defaultdict": defaultdict,
    "Config": Config,
}
FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, str, list, dict, set)}
FACTORIES["None"] = None
# tag: (type, to JSON, from JSON)
ATOMS: dict[str, tuple[type, Callable[[Any], Json], Callable[[Json], object]]] = {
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
TAGS = {kind: tag for tag, kind in (COLLECTIONS | MAPPINGS).items()}
TAGS |= {kind: tag for tag, (kind, _, _) in ATOMS.items()}


def describe(place: Place) -> str:
    """A place as it is written in code: `opt['state'][0]`."""
    return f"{place[0]}{''.join(f'[{key!r}]' for key in place[1:])}" if place else "The state"


def unstorable(place: Place, what: str, repair: str = "") -> StateError:
    repair = repair or (
        "Keep it as tensors, arrays, numbers, text, built-in containers, dataclasses and enums; or "
        "track it under a name of its own, with sr.state(get, set) if it has no state_dict()."
    )
    return StateError(f"{describe(place)} is {what}, which a checkpoint cannot hold. {repair}")
