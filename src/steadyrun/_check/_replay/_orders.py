"""What `steadyrun replay` tells one start of a script."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from steadyrun._check._orders import Orders

# What a value that is not finite may be, as JSON spells it. A mask is made of the last.
NAN, INFINITY, MINUS_INFINITY = "NaN", "Infinity", "-Infinity"


@dataclass(frozen=True)
class ReplayOrders(Orders):
    command: ClassVar[str] = "replay"
    observer: ClassVar[str] = "_inspector:Inspector"

    run: str = ""  # the real folder
    target: int | None = None  # the step to look into, and
    before: int | None = None  # the one that was taken before it
    searches: bool = False  # halt as soon as something is not finite
    recorded: int = 0  # the history ends here, and `seconds` count from there
    excused: Sequence[str] = ()  # keys that were not finite in the history, and did no harm
    is_eager: bool = False  # take the target without torch.compile, which may change its bits
    batch_file: str | None = None
    debugged_rank: int | None = None

    @property
    def folder(self) -> Path:
        """The copy that stands in for the run."""
        return Path(self.scratch, self.story)
