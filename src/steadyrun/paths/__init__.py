"""Folders, atomic writes, and a `Path` that is pleasant to print."""

from steadyrun.paths._folders import absolute, ensure_dir, ensure_parent, new_version
from steadyrun.paths._path import Path
from steadyrun.paths._write import atomic_write as atomic_write
from steadyrun.paths._write import ensure_durable_dir as ensure_durable_dir
from steadyrun.paths._write import strict_json as strict_json
from steadyrun.paths._write import sync_dir as sync_dir
from steadyrun.paths._write import write_json, write_lines

__all__ = [
    "Path",
    "absolute",
    "ensure_dir",
    "ensure_parent",
    "new_version",
    "write_json",
    "write_lines",
]
