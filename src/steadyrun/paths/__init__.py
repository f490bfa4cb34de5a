"""Folders, atomic writes, and a `Path` that is pleasant to print."""

from steadyrun.paths._folders import absolute, ensure_dir, ensure_parent, new_version
from steadyrun.paths._json import strict_json
from steadyrun.paths._path import Path, StrPath
from steadyrun.paths._write import (
    atomic_write,
    ensure_durable_dir,
    sync_dir,
    sync_file,
    write_json,
    write_lines,
)

__all__ = [
    "Path",
    "absolute",
    "ensure_dir",
    "ensure_parent",
    "new_version",
    "write_json",
    "write_lines",
]
