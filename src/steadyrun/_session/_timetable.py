"""What falls due by the step count or the clock: saves, reports and the time limit."""

from __future__ import annotations

import math
import time

from steadyrun._session._agreement import Wishes
from steadyrun._session._options import Cadence
from steadyrun._session._signals import TIME_LIMIT

_MOST_UNREPORTED_STEPS = 500  # bounds the memory that logged values take


class Timetable:
    """Only the leader has one, since the ranks' clocks differ."""

    def __init__(self, cadence: Cadence, deadline: float | None, report_every: float) -> None:
        self._save_every = math.inf if cadence.seconds is None else cadence.seconds
        self._deadline = math.inf if deadline is None else deadline
        self._report_every = report_every
        self._next_report = self._report_step = 0.0
        self.note_save()

    def note_save(self) -> None:
        self._next_save = time.monotonic() + self._save_every

    def add_to(self, wishes: Wishes, step: int, *, at_limit: bool) -> None:
        now = time.monotonic()
        if now >= self._deadline and not at_limit:
            wishes.stop = wishes.stop or TIME_LIMIT
        if now >= self._next_save:
            wishes.save, self._next_save = True, now + self._save_every
        if now >= self._next_report or step >= self._report_step:
            wishes.report, self._next_report = True, now + self._report_every
            self._report_step = step + _MOST_UNREPORTED_STEPS
