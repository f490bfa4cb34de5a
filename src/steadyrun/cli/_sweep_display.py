"""What `steadyrun sweep` shows: the list of points, the live table, and the closing summary."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from steadyrun._format import METRICS
from steadyrun._sweep import OUTPUT, Array, Entry, LocalRunner, Sweep, summary_or_none
from steadyrun._wording import counted
from steadyrun.cli._output import STATUS_STYLES, console, print_json, say, table, text
from steadyrun.metrics import last_row

_REDRAW = 0.5  # seconds
_ORDER = (
    "finished",
    "running",
    "queued",
    "waiting",
    "stopped",
    "killed",
    "failed",
    "damaged",
    "new",
)
_STOPPING = "Waiting for the running points to save. Press Ctrl-C again to quit without."


def listing(sweep: Sweep, as_json: bool) -> None:
    if as_json:
        return print_json(_rows(sweep))
    out = console()
    for entry in sweep.entries:  # not through rich, which takes a minute for 100,000 lines
        print(f"{entry.status:9}", *map(_quoted, entry.point.shown))
        if entry.status == "failed" and entry.note.error:
            print(_error(entry))
    out.print(_tally(sweep.counts()))


def submission(sweep: Sweep, arrays: list[Array], as_json: bool) -> None:
    if as_json:
        return print_json(_rows(sweep))
    out = console()
    for array in arrays:
        say(f"Submitted {_points(array.size)} as job {array.job}: {_short(array.script)}")
    if not arrays:
        out.print("Nothing to submit.")
    out.print(_tally(sweep.counts()))


def outcome(runner: LocalRunner, as_json: bool) -> None:
    sweep = runner.sweep
    if as_json:
        return print_json(_rows(sweep))
    out = console()
    for entry in runner.ended:
        if entry.note.error and not entry.note.unknown_key:
            out.print(_line(entry, _short(entry.folder / OUTPUT)), soft_wrap=True)
            out.print(_error(entry), soft_wrap=True)
    counts = sweep.counts()
    out.print(_tally(counts))
    if bare := sum(e.status == "finished" and e.note.run is None for e in runner.ended):
        out.print(f"{_points(bare)} opened no steadyrun.Run, and went by exit status alone.")
    if set(counts) != {"finished"} and not runner.misspelt:
        out.print("Run the same command to go on.")


@contextmanager
def progress(runner: LocalRunner) -> Iterator[Callable[[], None]]:
    """On stderr: a line for each point that ends and, in a terminal, a table of those running."""
    out = console(stderr=True)
    live = Live(console=out, auto_refresh=False, transient=True)
    reported = 0
    awaited: set[Entry] = set()
    next_redraw = 0.0
    stopping = False
    fixed = set.intersection(*(set(entry.point.shown) for entry in runner.sweep.entries))

    def on_tick() -> None:
        nonlocal reported, next_redraw, stopping
        with suppress(OSError):  # the terminal has closed, and the points must still save
            if runner.signal and runner.running and not stopping:
                stopping = True
                out.print(text(_STOPPING, "yellow"))
            for entry in runner.ended[reported:]:
                reported += 1
                out.print(_line(entry, entry.point.name), soft_wrap=True)
                if entry.note.error and (runner.running or runner.waiting):  # the end may be far
                    out.print(_error(entry), soft_wrap=True)
            if not out.is_interactive:
                for entry in set(runner.elsewhere) - awaited:
                    awaited.add(entry)
                    out.print(text(f"Waiting for {entry.point.name}, which runs elsewhere."))
            elif time.monotonic() >= next_redraw:
                live.start()
                live.update(_live_table(runner, out, fixed), refresh=True)
                next_redraw = time.monotonic() + _REDRAW

    try:
        yield on_tick
        on_tick()
    finally:
        with suppress(OSError):
            live.stop()


def _live_table(runner: LocalRunner, out: Console, fixed: set[str]) -> Group:
    """A row for each running point, named by its arguments that are not `fixed`."""
    rows = table("point", "status", "step", "latest", right=("step",))
    for column in rows.columns:
        column.no_wrap, column.overflow = True, "ellipsis"
    running = runner.running
    for entry in [*running, *runner.elsewhere][: max(out.height - 6, 1)]:
        run = summary_or_none(entry.folder)
        status, step, latest = "starting", "", ""
        if run is not None:
            status = "running" if run.status in ("running", "finished") else status
            step = f"{run.step:,}" + (f"/{run.total_steps:,}" if run.total_steps else "")
            latest = " ".join(f"{key}={value:.4g}" for key, value in _latest(run.dir).items())
        status = status if entry in running else "elsewhere"
        varying = [argument for argument in entry.point.shown if argument not in fixed]
        name = text(" ".join(varying) or entry.point.name)
        name.truncate(max(out.width - 30, 10), overflow="ellipsis")
        values = text(latest, "dim")
        rows.add_row(name, text(status, STATUS_STYLES["running"]), step, values)
    rows.columns[-1].ratio, rows.expand = 1, True
    counts = runner.sweep.counts()
    counts.subtract(entry.status for entry in runner.waiting)
    counts["waiting"] = len(runner.waiting)
    return Group(rows, _tally(counts))


def _latest(folder: Path) -> dict[str, float]:
    with suppress(OSError):
        row = last_row(folder / METRICS) or {}
        return {key: value for key, value in row.items() if isinstance(value, float)}
    return {}


def _line(entry: Entry, what: str) -> Text:
    return Text.assemble(
        text(f"{entry.status:10}", STATUS_STYLES.get(entry.status, "")), text(what)
    )


def _error(entry: Entry) -> Text:
    return text(f"{'':10}{entry.note.error}")


def _tally(counts: dict[str, int]) -> Text:
    parts = [
        text(f"{counts[status]:,} {status}", STATUS_STYLES.get(status, ""))
        for status in _ORDER
        if counts.get(status)
    ]
    return Text.assemble(f"{_points(sum(counts.values()))}: ", Text(", ").join(parts), ".")


def _points(count: int) -> str:
    return counted(count, "point")


def _quoted(argument: str) -> str:
    """For a shell; in double quotes where they do, since the argument may hold single ones."""
    is_safe = "'" in argument and not set(argument) & set('"$`\\!')
    return f'"{argument}"' if is_safe else shlex.quote(argument)


def _short(path: Path) -> str:
    return str(path).removeprefix(os.getcwd() + os.sep)


def _rows(sweep: Sweep) -> list[dict[str, object]]:
    return [
        {
            "dir": entry.folder,
            "status": entry.status,
            "settings": {setting.key: setting.value for setting in entry.point.settings},
            "arguments": entry.point.shown,
            "error": entry.note.error,
            "job": entry.job,
        }
        for entry in sweep.entries
    ]
