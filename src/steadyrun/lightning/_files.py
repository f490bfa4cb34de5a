"""The files that the script's own ModelCheckpoint and loggers write."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from steadyrun._session import Session
from steadyrun._trainers import Patches
from steadyrun.lightning._private import Internals

_WRITTEN = "lightning-files.jsonl"  # the step and the path of each file that ModelCheckpoint named


def _checkpointers(inside: Internals) -> list[Any]:
    kind = inside.pl.callbacks.ModelCheckpoint
    return [callback for callback in inside.trainer.callbacks if isinstance(callback, kind)]


def keep_from_real_files(inside: Internals, scratch: Path, patches: Patches) -> None:
    """For a rehearsal, whose checkpoints would push out those of the real run."""
    dummy = inside.pl.loggers.logger.DummyLogger
    patches.set(inside.trainer, "loggers", [dummy() for _ in inside.trainer.loggers])
    for callback in _checkpointers(inside):
        patches.set(callback, "dirpath", str(scratch / "lightning"))


def overwrite_lost_work(inside: Internals, session: Session, patches: Patches) -> None:
    """Work that is done again replaces its files. Lightning would put `-v1` copies beside them."""
    journal = session.options.dir / _WRITTEN
    lost = session.team.on_leader(lambda: _written_after(journal, session.step))

    def is_taken(exists: Callable[[str, Any], bool], path: str, trainer: Any) -> bool:
        if path in lost:
            lost.remove(path)
        elif exists(path, trainer):
            return True
        if session.team.is_leader:
            with journal.open("a", encoding="utf-8") as file:
                file.write(f"\n{json.dumps([session.step, path])}")
        return False

    for callback in _checkpointers(inside):
        patches.wrap(callback, "file_exists", is_taken)


def _written_after(journal: Path, step: int) -> set[str]:
    steps = {}
    for line in journal.read_bytes().splitlines() if journal.exists() else ():
        with suppress(ValueError, TypeError):  # a kill may have torn it
            written_at, path = json.loads(line)
            steps[path] = written_at
    return {path for path, written_at in steps.items() if written_at > step}
