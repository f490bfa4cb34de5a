"""What earlier attempts left in W&B's offline files. There is no server to ask, and no reader."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steadyrun.metrics._history import Row

# A file is a LevelDB log: blocks that hold pieces of records, each with this header.
_BLOCK = 2**15
_HEADER = struct.Struct("<IHB")  # checksum, length, kind
_WHOLE, _LAST = 1, 4


def last_values(folder: Path, run_id: str) -> Row:
    """Each key's last value in the newest attempt that logged a step."""
    files = folder.glob(f"offline-run-*/run-{run_id}.wandb")
    for path in sorted(files, key=lambda path: path.stat().st_mtime_ns, reverse=True):
        values = {key: value for row in rows(path) for key, value in row.items()}
        if "step" in values:
            return values
    return {}


def rows(path: Path) -> Iterator[Row]:
    for record in records(path):
        if items := record.history.item:
            yield {
                item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items
            }


def records(path: Path) -> Iterator[Any]:
    """As far as a kill has left them whole."""
    from wandb.proto import wandb_internal_pb2

    data, offset = b"", _HEADER.size  # the file's own header is as long as a piece's
    with open(path, "rb") as stream:
        while block := stream.read(_BLOCK):
            while offset + _HEADER.size <= len(block):
                _, length, kind = _HEADER.unpack_from(block, offset)
                offset += _HEADER.size + length
                if offset > len(block) or not kind:
                    return
                data += block[offset - length : offset]
                if kind in (_WHOLE, _LAST):
                    yield wandb_internal_pb2.Record.FromString(data)  # type: ignore[attr-defined]
                    data = b""
            offset = 0
