"""The best value of one metric so far."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any


@dataclass
class Best:
    mode: str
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
        return cls(mode, key.strip())

    def offer(self, value: float, step: int) -> bool:
        """Take `value` if it is a new best. NaN never is, and of equal values the earlier stays."""
        if math.isnan(value):
            return False
        if self.value is None or (value > self.value if self.mode == "max" else value < self.value):
            self.value, self.step = value, step
            return True
        return False

    def state(self) -> dict[str, Any] | None:
        return None if self.value is None else dict(vars(self))

    def load(self, state: dict[str, Any] | None) -> None:
        """Go on from a stored best, if that was of the same metric."""
        self.value = self.step = None
        if state is not None and (state["mode"], state["key"]) == (self.mode, self.key):
            self.value, self.step = state["value"], state["step"]
