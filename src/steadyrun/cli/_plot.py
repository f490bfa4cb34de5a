"""`steadyrun plot`."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from steadyrun import _report, paths
from steadyrun._report import Summary
from steadyrun.cli import _runs
from steadyrun.cli._output import WRONG_CALL, fail, say, warn, wrong_call
from steadyrun.cli._runs import At, Metrics, Over, Where

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".png", ".svg", ".pdf")
_PANELS = 9  # unless the metrics are named


def plot(
    runs: Annotated[list[str], typer.Argument(help="Runs, or folders or addresses with runs.")],
    metric: Metrics = None,
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="FILE", help="A .png, .svg or .pdf file.")
    ] = Path("plot.png"),
    smooth: Annotated[
        float, typer.Option(metavar="WEIGHT", help="Of a moving average: from 0 to below 1.")
    ] = 0.0,
    log: Annotated[bool, typer.Option("--log", help="A logarithmic value axis.")] = False,
    over: Over = None,
    heatmap: Annotated[
        tuple[str, str] | None,
        typer.Option(metavar="X Y", help="Draw the mean over seeds against two settings."),
    ] = None,
    at: At = "last",
    where: Where = None,
) -> None:
    """Draw curves, mean curves with a band, or a heatmap, to PNG, SVG or PDF.

    \b
    Examples:
      steadyrun plot runs/a runs/b --metric loss --smooth 0.9 --log
      steadyrun plot runs/sweep --over seed --out curves.pdf
      steadyrun plot runs/sweep --metric val_acc --heatmap lr weight_decay
    """
    if out.suffix.lower() not in _FORMATS:
        fail(f"Cannot write {out}: its name must end in .png, .svg or .pdf.", WRONG_CALL)
    if not 0 <= smooth < 1:
        fail(f"--smooth is from 0 to below 1, such as 0.9, not {smooth:g}.", WRONG_CALL)
    if heatmap and (smooth or log or len(metric or ()) > 1):
        fail("A heatmap takes one --metric, and neither --smooth nor --log.", WRONG_CALL)
    if not heatmap and at != "last":
        fail("--at is for --heatmap. Curves show every value.", WRONG_CALL)

    with _report.styled(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        with wrong_call():
            folders = [_report.readable(place, history=True) for place in runs]
            found = _report.require_runs(folders, where or ())
            if heatmap:
                figure = _heatmap(found, metric[0] if metric else None, over, at, *heatmap)
            else:
                figure = _curves(found, list(dict.fromkeys(metric or ())), over, smooth, log)
        paths.atomic_write(out.expanduser(), _report.render_figure(figure, out.suffix[1:].lower()))
    for message in list(dict.fromkeys(str(each.message) for each in caught))[:3]:
        warn(message)  # such as a character that the font lacks
    _runs.warn_of_damage(found)
    say(f"Wrote {out}")


def _curves(
    runs: list[Summary], metrics: list[str], over: list[str] | None, smooth: float, log: bool
) -> Figure:
    _report.check_metrics(runs, metrics)
    if not metrics:
        logged = _report.leading_metrics(runs, _report.metric_names(runs))
        if not logged:
            fail("There is nothing to draw: no metric has been logged so far.")
        if len(logged) > _PANELS:
            warn(f"Drawing {_PANELS} of {len(logged)} metrics. Choose others with --metric.")
        metrics = logged[:_PANELS]
    if not over:
        return _report.curves_figure(runs, metrics, smooth, log)
    groups = _report.group_runs(runs, over, None)
    if not any(group.counted for group in groups):
        fail("There is nothing to average: every run is unfinished or diverged. Leave out --over.")
    return _report.bands_figure(groups, metrics, smooth, log)


def _heatmap(
    runs: list[Summary], metric: str | None, over: list[str] | None, at: str, *names: str
) -> Figure:
    over = over or ["seed"]
    by, keys = _report.measure_runs(runs, metric, at), _report.group_axes(runs, over)
    x, y = (_report.find_key(name, keys, "varying setting") for name in names)
    if x == y:
        raise ValueError(f"--heatmap takes two settings, but both are {x}.")
    return _report.heatmap_figure(_report.group_runs(runs, over, by), by, x, y)
