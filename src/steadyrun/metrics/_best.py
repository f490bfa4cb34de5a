"""The best value of one metric so far."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from steadyrun._format import Score


@dataclass
class Best:
    mode: Literal["min", "max"]
    key: str
    value: float | None = None
    step: int | None = None

    @classmethod
    def parse(cls, text: str) -> Best:
        mode, _, key = text.partition(":") if isinstance(text, str) else ("", "", "")
        if mode not in ("min", "max") or not key.strip():
            raise ValueError(
                f"best={text!r} is not understood. Write 'min:KEY' or 'max:KEY' with a key that "
                "run.log gets, such as 'max:val_acc'."
            )
        return cls("min" if mode == "min" else "max", key.strip())

    def is_beaten_by(self, value: float) -> bool:
        """NaN never wins, and of equal values the earlier stays."""
        if self.value is None:
            return not math.isnan(value)
        return value > self.value if self.mode == "max" else value < self.value

    def offer(self, value: float, step: int) -> bool:
        """Take `value` if it is a new best."""
        if is_best := self.is_beaten_by(value):
            self.value, self.step = value, step
        return is_best

    def state(self) -> Score | None:
        if self.value is None or self.step is None:
            return None
        return Score(self.mode, self.key, self.value, self.step)

    def load(self, scores: Iterable[Score | None]) -> None:
        """Go on from the one among `scores` that is of the same metric, if any."""
        same = [s for s in scores if s is not None and (s.mode, s.key) == (self.mode, self.key)]
        self.value, self.step = (same[0].value, same[0].step) if same else (None, None)
