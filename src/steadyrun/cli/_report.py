"""`steadyrun report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from rich import filesize

from steadyrun import _report, paths
from steadyrun._wording import counted
from steadyrun.cli import _runs
from steadyrun.cli._output import WRONG_CALL, fail, say, wrong_call
from steadyrun.cli._runs import At, Over, Place, Where
from steadyrun.cli._summary import points_without_a_run


def report(
    root: Place = ".",
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="FILE", help="The .html file to write.")
    ] = Path("report.html"),
    metric: Annotated[
        str | None,
        typer.Option("--metric", "-m", metavar="KEY", help="The metric to average, as in summary."),
    ] = None,
    over: Over = None,
    at: At = "last",
    where: Where = None,
) -> None:
    """Write one HTML file, which works offline: a table of runs and their curves.

    \b
    Examples:
      steadyrun report runs
      steadyrun report runs/sweep --metric val_acc --at best --out sweep.html
    """
    if out.suffix.lower() not in (".html", ".htm"):
        fail(f"Cannot write {out}: its name must end in .html.", WRONG_CALL)
    with wrong_call():
        top = _report.readable(root, history=True)
        runs = _report.require_runs([top], where or ())
        notes = points_without_a_run(top)
        page = _report.build_page(top, runs, metric, over or ["seed"], at, notes).encode()
    paths.atomic_write(out.expanduser(), page)
    _runs.warn_of_damage(runs)
    say(f"Wrote {out} ({counted(len(runs), 'run')}, {filesize.decimal(len(page))})")
