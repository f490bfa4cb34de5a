"""metrics.jsonl: a line of strict JSON for each step that logged. This imports no torch."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from steadyrun._format import METRICS, RECORD, is_run
from steadyrun.errors import FolderError

Row = dict[str, Any]

_ROW_START = b'{"step": '
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_encode = json.JSONEncoder(allow_nan=False).encode
_decode_finite = msgspec.json.Decoder(dict[str, int | float]).decode


def read_metrics(dir: str | os.PathLike[str]) -> list[Row]:
    """A run's metrics: a dict for each step that logged something, in order, each with `"step"`.

    It takes no lock, and works while the run is writing. A torn last line is skipped; any other
    line that is not a row is a `FolderError`. `dir` may be a mirror's address.

    >>> import steadyrun as sr
    >>> with sr.Run("run") as run:
    ...     for step in run.steps(steps=2):
    ...         run.log(loss=1 / step)
    >>> sr.read_metrics("run")
    [{'step': 1, 'loss': 1.0}, {'step': 2, 'loss': 0.5}]
    """
    if isinstance(dir, str) and ":" in dir:  # so that a folder costs no import
        from steadyrun._store import is_remote

        if is_remote(dir):
            return _read_afar(dir)
    folder = Path(dir).expanduser()
    if not (folder / METRICS).exists() and not is_run(folder):
        raise FileNotFoundError(f"{folder} is not a run: it has no run.json and no {METRICS}.")
    return list(rows(folder / METRICS))


def _read_afar(address: str) -> list[Row]:
    from tempfile import TemporaryDirectory

    from steadyrun._store import open_store, unwatched

    store = open_store(address)
    with TemporaryDirectory(prefix="steadyrun-") as scratch:
        store.get(list(store.stat([METRICS, RECORD])), Path(scratch), unwatched)
        try:
            return read_metrics(Path(scratch))
        except (FileNotFoundError, FolderError) as error:
            raise type(error)(str(error).replace(scratch, store.address.rstrip("/"))) from None


def rows(path: Path) -> Iterator[Row]:
    """The file's rows, one at a time. Only its last line may be torn."""
    try:
        stream = open(path, "rb")  # noqa: SIM115
    except FileNotFoundError:
        return
    with stream:
        # Only as far as it went at first: beyond that may lie the end of a rewritten row.
        left, step = os.fstat(stream.fileno()).st_size, -1
        for number, line in enumerate(stream, 1):
            if left <= 0:
                return
            left -= len(line)
            row = parse(line)
            if row is not None and row["step"] > step:
                step = row["step"]
                yield row
            elif line.strip() and (left > 0 or not _is_torn(line, alone=step < 0)):
                raise FolderError(
                    f"Line {number} of {path} is damaged: {_flaw(line, step)}. Restore the file "
                    "from a copy, or mend or delete that line."
                )


def _flaw(line: bytes, last_step: int) -> str:
    if b"}\r{" in line:
        return "its rows are separated by carriage returns, and not by line feeds"
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        row = None
    if type(row) is not dict:
        return "it is not one JSON object"
    if type(row.get("step")) is not int or row["step"] <= last_step:
        return f'its "step" is not an integer above {last_step}'
    key = next(key for key, value in row.items() if not _is_number(value))
    return f"its {json.dumps(key)} is not a number"


def _is_number(value: object) -> bool:
    return type(value) in (int, float) or (type(value) is str and value in _NOT_FINITE)


def _is_torn(last_line: bytes, *, alone: bool) -> bool:
    """Whether a write that was cut short explains it. A power cut may leave zeros."""
    if alone:  # with no row before it, only its start shows that this is a history at all
        is_open = b"\n" not in last_line and b"\r" not in last_line
        return is_open and _ROW_START.startswith(last_line[: len(_ROW_START)].rstrip(b"\0"))
    return not last_line.endswith((b"}\n", b"}\r\n"))


def parse(line: bytes) -> Row | None:
    """The row on a line, or None if it is not a whole one."""
    try:
        row: Row = _decode_finite(line)  # nearly every line, several times as fast
    except (msgspec.DecodeError, ValueError):
        return _parse_any(line)
    return row if type(row.get("step")) is int else None


def _parse_any(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if type(row) is not dict or type(row.get("step")) is not int:
        return None
    for key, value in row.items():
        if type(value) is str and value in _NOT_FINITE:
            row[key] = _NOT_FINITE[value]
        elif type(value) not in (int, float):
            return None
    return row


def lines(new_rows: Iterable[Row]) -> bytes:
    """Each row begins with its step, which no key can imitate: its quotes would be escaped."""
    new_rows = list(new_rows)
    try:
        text = _encode(new_rows)[1:-1].replace('}, {"step": ', '}\n{"step": ')  # thrice as fast
    except ValueError:
        text = "\n".join(map(_line, new_rows))
    return f"{text}\n".encode() if new_rows else b""


def _line(row: Row) -> str:
    try:
        return _encode(row)
    except ValueError:
        return _encode({k: v if math.isfinite(v) else json.dumps(v) for k, v in row.items()})
