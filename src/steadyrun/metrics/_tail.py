"""Reading metrics.jsonl from its end. This module imports no torch."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec

from steadyrun.metrics._history import Row, parse

_FIRST_BLOCK, _LARGEST_BLOCK = 2**12, 2**18
_NAMES = msgspec.json.Decoder(dict[str, msgspec.Raw])  # it leaves the values unread


def last_row(path: Path) -> Row | None:
    return next((row for block in _blocks(path) for row in _rows(block)), None)


def is_unreadable(path: Path) -> bool:
    """Whether the file has whole lines, and yet no row. A kill tears only an unfinished line."""
    has_lines = any(b"\n" in block or b"\r" in block for block in _blocks(path))
    return has_lines and last_row(path) is None


def last_values(path: Path, keys: Collection[str] | None = None) -> dict[str, float]:
    """The last value of each metric, or of `keys`, for which it reads back only as far as needed.

    A metric that is logged once an epoch may be far from the end. Parsing every line on the way is
    slow, so a block is first searched for a name that has no value yet.
    """
    found: Row = {}
    for block in _blocks(path):
        if keys is None:
            has_news = not _has_only(found, block)
        elif wanted := [key for key in keys if key not in found]:
            has_news = any(json.dumps(key).encode() in block for key in wanted)
        else:
            break
        for row in _rows(block) if has_news else ():
            found |= {key: value for key, value in row.items() if key not in found}
    found.pop("step", None)
    return found if keys is None else {key: found[key] for key in keys if key in found}


def _has_only(known: Row, block: bytes) -> bool:
    try:
        return known.keys() >= set().union(*_NAMES.decode_lines(block))
    except (msgspec.DecodeError, ValueError, RecursionError):  # a torn line
        return False


def _rows(block: bytes) -> Iterator[Row]:
    return filter(None, map(parse, reversed(block.split(b"\n"))))


def _blocks(path: Path) -> Iterator[bytes]:
    """The file in blocks of whole lines, last block first."""
    try:
        stream = open(path, "rb")  # noqa: SIM115
    except FileNotFoundError:
        return
    with stream:
        end, size = stream.seek(0, os.SEEK_END), _FIRST_BLOCK
        while end:
            start = stream.seek(max(0, end - size))
            block = stream.read(end - start)
            cut = block.find(b"\n", 0, -1) + 1 if start else 0
            if start and not cut:  # one line is longer than the block
                size *= 2
                continue
            yield block[cut:]
            end, size = start + cut, min(2 * size, _LARGEST_BLOCK)
