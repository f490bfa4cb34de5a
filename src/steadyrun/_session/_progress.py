"""What the user sees while the loop runs: a bar on a terminal, and plain lines in a file."""

from __future__ import annotations

import multiprocessing.util
import os
import sys
import time
from typing import Any

from steadyrun import console, timing
from steadyrun._session._observer import Observer
from steadyrun.metrics import Row

_FIRST_LINE, _LINE_EVERY = 5.0, 60.0  # seconds; the gaps double from the one to the other
_SHOWN_METRICS = 6


class Progress(Observer):
    """Drawn from the loop itself. A drawing thread could hold a lock just as a worker forks."""

    @property
    def report_every(self) -> float:  # type: ignore[override]
        return 0.25 if self._is_terminal else 1.0

    def __init__(self) -> None:
        self._is_terminal = _is_terminal(sys.stderr)
        self._is_shown = False
        self._live: Any = None
        self._latest: Row = {}
        self._total: int | None = None
        self._began: int | None = None  # the step at which this attempt took up the loop
        self._rate, self._gap, self._next_replay_line = 0.0, _FIRST_LINE, 0.0
        multiprocessing.util.register_after_fork(self, Progress._in_child)

    def iterating(self) -> None:
        loop = self.session.loop
        if loop is None or loop.is_over or not self.session.team.is_leader:
            return
        self._total = loop.total()
        if not (self._is_shown or (self._is_terminal and loop.plan.has_its_bar)):
            self._is_shown, self._seen = True, (time.monotonic(), loop.step)
            self._began = loop.step if self._began is None else self._began
            self._next_line = time.monotonic() + self._gap
            self._streams = sys.stdout, sys.stderr
            if self._is_terminal:
                self._live = _live_display()

    def history_opened(self, step: int, newest: Row | None) -> None:
        self._latest, self._seen = {}, (time.monotonic(), step)  # a rollback goes back

    def reported(self, rows: list[Row]) -> None:
        for row in rows:
            self._latest |= row
        if not self._is_shown or (loop := self.session.loop) is None:
            return
        now, step = time.monotonic(), loop.step
        if now - self._seen[0] > self.report_every / 2 and step > self._seen[1]:
            rate = (step - self._seen[1]) / (now - self._seen[0])
            self._rate = 0.8 * self._rate + 0.2 * rate if self._rate else rate
            self._seen = (now, step)
        if self._live is not None:
            self._draw(step, loop.last_epoch)
        if now >= self._next_line:
            self._gap = min(2 * self._gap, _LINE_EVERY)
            self._next_line = now + self._gap
            line = "  ".join(self._position(step, loop.last_epoch) + self._metrics())
            if self._live is None:
                console.info("%s", line)
            elif (folder := self.session.attempt.folder) is not None:
                folder.note(line)

    def replaying(self, what: str, done: int, total: int) -> None:
        if time.monotonic() >= self._next_replay_line:
            self._next_replay_line = time.monotonic() + _FIRST_LINE
            console.info("Replaying %s to find the place: %d of %d.", what, done, total)

    def close(self) -> None:
        self._is_shown = False
        if self._live is not None:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()  # half a line waits in rich's stand-in
            self._live.stop()
            self._live = None

    paused = close

    def loop_left(self) -> None:
        loop = self.session.loop
        if loop is not None and self._began is not None and loop.step > self._began:
            what = f"Finished phase {loop.number + 1}" if loop.number else "Finished"
            console.info("%s", f"{what} at step {loop.step}. {self._summary()}".rstrip())
        self._began, self._latest, self._rate = None, {}, 0.0

    def _summary(self) -> str:
        return "  ".join(self._metrics())

    def _position(self, step: int, epoch: int | None) -> list[str]:
        parts = [f"step {step}" + (f"/{self._total}" if self._total else "")]
        if epoch is not None:
            parts.append(f"epoch {epoch}")
        if self._rate:
            fast = self._rate >= 1
            parts.append(f"{self._rate:.1f} steps/s" if fast else f"{1 / self._rate:.1f} s/step")
            if self._total:
                parts.append(f"{timing.eta(step - 1, self._total, 1 / self._rate)} left")
        return parts

    def _metrics(self) -> list[str]:
        keys = [key for key in self._latest if key != "step"][:_SHOWN_METRICS]
        return [
            f"{key if key.isprintable() else ascii(key)}="
            f"{self._latest[key]:{'.4g' if isinstance(self._latest[key], float) else 'd'}}"
            for key in keys
        ]

    def _draw(self, step: int, epoch: int | None) -> None:
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        top = Table.grid(padding=(0, 2))
        position = Text("  ".join(self._position(step, epoch)), no_wrap=True)
        top.add_row(ProgressBar(self._total, step, width=24), position)
        display = Table.grid()
        display.add_row(top)
        display.add_row(Text(self._summary(), "cyan", no_wrap=True, overflow="ellipsis"))
        self._live.update(display, refresh=True)

    def _in_child(self) -> None:
        if self._live is not None:  # or a worker's print would draw a bar of its own
            sys.stdout, sys.stderr = self._streams


def _live_display() -> object:
    from rich.console import Console
    from rich.live import Live

    live = Live(
        console=Console(file=sys.stderr, soft_wrap=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=_is_terminal(sys.stdout),  # `> out.txt` still gets what is printed
    )
    live.start()
    return live


def _is_terminal(stream: Any) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"
