"""Taking secrets out of what is stored already, as by a release that did not hide them."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

from steadyrun import config, console, paths
from steadyrun._format import (
    CHECKPOINTS,
    CONFIG,
    LOG,
    MANIFEST,
    RECORD,
    AttemptRecord,
    cleaned_manifest,
)
from steadyrun._nested import same
from steadyrun._secrets import hide, hide_command, hide_data, hide_settings
from steadyrun.errors import CheckpointError, ConfigError


def clean_attempts(attempts: list[AttemptRecord]) -> None:
    """In place. Names come first, since they show what to look for in the rest."""
    for attempt in attempts:
        if "command" in attempt:
            attempt["command"] = hide_command(attempt["command"])
        for name, sides in attempt.get("changes", {}).items():
            sides |= {side: hide_settings({name: sides[side]}).popitem()[1] for side in sides}
    for attempt in attempts:
        parts: Any = {key: attempt.get(key) for key in ("command", "changes", "error")}
        attempt.update(hide_data({key: part for key, part in parts.items() if part}))  # type: ignore[typeddict-item]


def clean_folder(folder: Path, attempts: list[AttemptRecord]) -> None:
    """Each file is replaced atomically, and only if it holds a secret."""
    texts = [folder / LOG, folder / f"damaged-{RECORD}"]
    try:
        stored = config.read_file(folder / CONFIG)
        if not same(hidden := hide_settings(stored), stored):
            config.save(hidden, folder / CONFIG)
    except (ConfigError, TypeError, OSError):
        texts.append(folder / CONFIG)
    for path in folder.glob(f"{CHECKPOINTS}/*/{MANIFEST}"):  # also those that were set aside
        try:
            if cleaned := cleaned_manifest(path):
                paths.atomic_write(path, cleaned)
        except CheckpointError:
            texts.append(path)
        except OSError as error:
            _warn(path, error)
    clean_attempts(attempts)
    for path in [*texts, *folder.glob(f"{CHECKPOINTS}/*/.{MANIFEST}.*.tmp")]:
        clean_text(path)


def clean_text(path: Path) -> None:
    def hidden(lines: bytes) -> bytes:
        return hide(lines.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    try:
        with suppress(FileNotFoundError), open(path, "rb") as stream:
            blocks = iter(lambda: b"".join(stream.readlines(2**20)), b"")
            if any(hidden(block) != block for block in blocks):
                paths.atomic_write(path, hidden(path.read_bytes()))
    except OSError as error:
        _warn(path, error)


def _warn(path: Path, error: OSError) -> None:
    console.get_logger().warning("Could not clear %s of secrets: %s.", path, error.strerror)
