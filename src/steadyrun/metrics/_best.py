"""The best value of one metric so far."""

from __future__ import annotations

import math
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

    def offer(self, value: float, step: int) -> bool:
        """Take `value` if it is a new best. NaN never is, and of equal values the earlier stays."""
        if math.isnan(value):
            return False
        if self.value is None or (value > self.value if self.mode == "max" else value < self.value):
            self.value, self.step = value, step
            return True
        return False

    def state(self) -> Score | None:
        if self.value is None or self.step is None:
            return None
        return Score(self.mode, self.key, self.value, self.step)

    def load(self, score: Score | None) -> None:
        """Go on from a stored best, if that was of the same metric."""
        self.value = self.step = None
        if score is not None and (score.mode, score.key) == (self.mode, self.key):
            self.value, self.step = score.value, score.step
