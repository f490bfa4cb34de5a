"""A checkpoint's files one at a time, in any folder of this machine that is laid out as a run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from steadyrun._format import Manifest, Span, file_spans, read_header, verify_file
from steadyrun._threads import in_threads
from steadyrun.errors import DamagedCheckpointError
from steadyrun.remote._view import folder_of


class Content(NamedTuple):
    """Files with equal contents are interchangeable."""

    size: int
    spans: tuple[Span, ...]


def contents(manifest: Manifest) -> dict[str, Content]:
    """By each file's name in the run."""
    spans, folder = file_spans(manifest, manifest.pieces()), folder_of(manifest.run.step)
    return {
        f"{folder}/{name}": Content(file.size, tuple(spans.get(name, [read_header(file)])))
        for name, file in manifest.files.items()
    }


def faults(
    root: Path, names: Sequence[str], expected: dict[str, Content]
) -> dict[str, DamagedCheckpointError]:
    """The files that are missing or not as expected, each with its error."""

    def fault(name: str) -> DamagedCheckpointError | None:
        try:
            verify_file(root / name, *expected[name])
        except DamagedCheckpointError as error:
            return error
        return None

    found = zip(names, in_threads(fault, names), strict=True)
    return {name: error for name, error in found if error is not None}
