"""How values are written for people and spreadsheets."""

from __future__ import annotations

import csv
import io
import json
import math
from collections.abc import Iterable, Mapping

from steadyrun.config import read_word

LIMIT = 1e300  # a larger value counts as infinite: a difference or an axis would overflow
COLORS = (
    *("#3b6fd4", "#e8792b", "#2a9d6f", "#d6455d", "#8a5fd0"),
    *("#1aa3b8", "#c9a11a", "#d561b0", "#8a6a4f", "#6b7686"),
)


def format_setting(value: object) -> str:
    """A config value in full. Text gets quotes only if it would pass for something else."""
    if isinstance(value, str) and read_word(value) == value == value.strip():
        return value
    return json.dumps(value, ensure_ascii=False)


def label(settings: Mapping[str, object]) -> str:
    return "  ".join(f"{key}={format_setting(value)}" for key, value in settings.items())


def format_number(value: float | None, digits: int = 4) -> str:
    if value is None:
        return ""
    if isinstance(value, int) or 10**digits <= abs(value) < 1e9:
        return f"{round(value):,}"
    return f"{value:#.{digits}g}".removesuffix(".") if value else "0"


def decimals(values: Iterable[float]) -> str:
    """A format under which a column's points line up, and its smallest value has four digits."""
    sizes = [abs(value) for value in values if value] or [1]
    if min(sizes) < 1e-4 or max(sizes) >= 1e7:
        return ".3e"
    return f".{max(0, 3 - math.floor(math.log10(min(sizes))))}f"


def format_span(seconds: float) -> str:
    """A rough length of time, such as `3h`."""
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def printable(line: str) -> str:
    """`line` with its control characters spelt out."""
    if line.isprintable():
        return line
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    """All text is quoted, and gets an apostrophe if a spreadsheet would take it for a formula."""
    stream = io.StringIO()
    writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows(map(_cell, row) for row in rows)
    return stream.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, list | dict):
        return format_setting(value)
    if isinstance(value, str) and (value[:1].isspace() or value.startswith(tuple("=+-@"))):
        return f"'{value}"
    return value
