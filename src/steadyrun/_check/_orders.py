"""What `steadyrun check` tells one start of a script, and the way back. This imports no torch."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from steadyrun._session import OBSERVER_VARIABLE

_VARIABLE = "STEADYRUN_PRIVATE_PROBE"

Digests = dict[str, str]  # for each key within an object, its value or a hash of it
HASHED = "hash "  # begins a hash, as in `_tensors`, which imports torch
AnyOrders = TypeVar("AnyOrders", bound="Orders")


@dataclass(frozen=True)
class Orders:
    command: ClassVar[str] = "check"
    observer: ClassVar[str] = "_probe:Probe"  # who carries them out

    mailbox: str  # a folder for this start's events; once it is gone, nobody is listening
    checker: dict[str, Any]  # its `_process.identity()`
    scratch: str  # where runs go; a bare name means beside the script's own folder
    story: str  # starts with the same story share their run folders
    loop: int  # the Run to record, from 1, among those that loop
    joined: bool = False  # record what all ranks do together, and not each one's part
    finish_at: Sequence[int] = ()  # end a phase early at each of these steps
    save_at: int | None = None
    halt_at: int | None = None  # wait to be killed after this step; or else after
    steps: int | None = None  # this many steps, or
    seconds: float | None = None  # this long, whichever comes first

    def as_environment(self) -> dict[str, str]:
        return {
            _VARIABLE: json.dumps(asdict(self)),
            OBSERVER_VARIABLE: f"{__package__}.{self.observer}",
        }

    @classmethod
    def received(cls: type[AnyOrders]) -> AnyOrders:
        return cls(**json.loads(os.environ[_VARIABLE]))

    def scratch_for(self, real: Path) -> Path:
        """The disk that holds the real run has room for its checkpoints. Others may not."""
        return next(parent for parent in real.parents if parent.is_dir()) / self.scratch

    def tell(self, event: str, **facts: object) -> None:
        path = Path(self.mailbox, f"{socket.gethostname()}-{os.getpid()}.jsonl")
        with open(path, "a", encoding="utf-8") as stream:
            stream.write(json.dumps({"event": event, **facts}) + "\n")
