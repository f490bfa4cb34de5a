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


class LostWork:
    """Work that is done again replaces its files. Lightning would put `-v1` copies beside them."""

    def __init__(self, inside: Internals, session: Session, patches: Patches) -> None:
        self._session, self._journal = session, session.options.dir / _WRITTEN
        self._paths: set[str] = set()
        for callback in _checkpointers(inside):
            patches.wrap(callback, "file_exists", self._is_taken)

    def look(self) -> None:
        """On all ranks: the files of later steps than the present one are lost work."""
        session = self._session
        self._paths = session.team.on_leader(lambda: _written_after(self._journal, session.step))

    def _is_taken(self, exists: Callable[[str, Any], bool], path: str, trainer: Any) -> bool:
        if path in self._paths:
            self._paths.remove(path)
        elif exists(path, trainer):
            return True
        if self._session.team.is_leader:
            with self._journal.open("a", encoding="utf-8") as file:
                file.write(f"\n{json.dumps([self._session.step, path])}")
        return False


def _written_after(journal: Path, step: int) -> set[str]:
    steps = {}
    for line in journal.read_bytes().splitlines() if journal.exists() else ():
        with suppress(ValueError, TypeError):  # a kill may have torn it
            written_at, path = json.loads(line)
            steps[path] = written_at
    return {path for path, written_at in steps.items() if written_at > step}
