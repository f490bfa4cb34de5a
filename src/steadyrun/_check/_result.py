"""What a check found. The fields are the keys of `steadyrun check --json`, so they are public."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from steadyrun._check._compare import Difference

Verdict = Literal["exact", "inexact", "nondeterministic", "failed"]


@dataclass(frozen=True)
class Kill:
    checkpoint: int
    killed_after: int
    epoch_end: bool  # of the checkpoint's step


@dataclass
class Covered:
    first_step: int
    last_step: int
    whole_loop: bool
    ranks: int
    metrics: list[str]
    tracked: list[str]
    kills: list[Kill] = field(default_factory=list)


@dataclass
class Result:
    verdict: Verdict
    summary: str
    difference: Difference | None = None
    also: list[str] = field(default_factory=list)  # what else differs in that step
    causes: list[str] = field(default_factory=list)
    covered: Covered | None = None
    not_covered: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    output: str = ""  # the last lines of a script that failed
