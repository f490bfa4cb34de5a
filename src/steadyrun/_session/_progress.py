"""What the user sees while the loop runs: a bar on a terminal, and plain lines in a file."""

from __future__ import annotations

import multiprocessing.util
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from steadyrun import console, timing
from steadyrun.metrics import Row

_FIRST_LINE, _LINE_EVERY = 5.0, 60.0  # seconds; the gaps double from the one to the other
_SHOWN_METRICS = 6


class Progress:
    """Drawn from the loop itself. A drawing thread could hold a lock just as a worker forks."""

    def __init__(self, step: int, total: int | None, note: Callable[[str], None]) -> None:
        self._total, self._note = total, note
        self._latest: Row = {}
        self._seen = (time.monotonic(), step)
        self._rate = 0.0
        self._gap = _FIRST_LINE
        self._next_line = time.monotonic() + self._gap
        self._live: Any = None
        self._streams = sys.stdout, sys.stderr
        if _is_terminal(sys.stderr):
            from rich.console import Console
            from rich.live import Live

            self._live = Live(
                console=Console(file=sys.stderr, soft_wrap=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=_is_terminal(sys.stdout),  # `> out.txt` still gets what is printed
            )
            self._live.start()
            multiprocessing.util.register_after_fork(self, Progress._in_child)

    @property
    def interval(self) -> float:
        """Seconds between calls of `show`."""
        return 1.0 if self._live is None else 0.25

    def show(self, step: int, epoch: int | None, rows: list[Row]) -> None:
        for row in rows:
            self._latest |= row
        now = time.monotonic()
        if now - self._seen[0] > self.interval / 2 and step > self._seen[1]:
            rate = (step - self._seen[1]) / (now - self._seen[0])
            self._rate = 0.8 * self._rate + 0.2 * rate if self._rate else rate
            self._seen = (now, step)
        if self._live is not None:
            self._draw(step, epoch)
        if now >= self._next_line:
            self._gap = min(2 * self._gap, _LINE_EVERY)
            self._next_line = now + self._gap
            line = "  ".join(self._position(step, epoch) + self._metrics())
            (console.info if self._live is None else self._note)(line)

    def summary(self) -> str:
        return "  ".join(self._metrics())

    def close(self) -> None:
        if self._live is not None:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()  # half a line waits in rich's stand-in
            self._live.stop()
            self._live = None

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
        display.add_row(Text(self.summary(), "cyan", no_wrap=True, overflow="ellipsis"))
        self._live.update(display, refresh=True)

    def _in_child(self) -> None:
        if self._live is not None:  # or a worker's print would draw a bar of its own
            sys.stdout, sys.stderr = self._streams


class Replay:
    """Says how far a replay has come, now and then."""

    def __init__(self) -> None:
        self._next_line = 0.0

    def show(self, what: str, done: int, total: int) -> None:
        if time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _FIRST_LINE
            console.info("Replaying %s to find the place: %d of %d.", what, done, total)


def _is_terminal(stream: Any) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"
