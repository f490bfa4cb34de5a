"""The HTML report: one file that holds its data, its script and Plotly."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from datetime import datetime
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from steadyrun._report import _curves, _formats, _groups, _select
from steadyrun._report._curves import read_curves
from steadyrun._report._formats import format_number, format_setting
from steadyrun._report._groups import Group, Measure, group_axes, group_runs, measure_runs
from steadyrun._report._select import column_headings, differing_settings
from steadyrun._report._summary import Summary
from steadyrun.errors import MissingExtraError

_POINTS = 300_000  # shared among all curves, so that the page stays small enough to mail

Cell = tuple[str, float | None]  # the text, and the number to sort by if there is one


def build_page(
    root: Path, runs: list[Summary], metric: str | None, over: list[str], at: str
) -> str:
    library = _plotly()
    metrics = _select.leading_metrics(runs, _select.metric_names(runs))
    points = min(max(_POINTS // max(len(runs) * len(metrics), 1), 100), 2000)
    metric = metric or _groups.own_metric(runs) or next(iter(metrics), None)
    by = measure_runs(runs, metric, at) if metric else None
    views = [_runs_view(runs, metrics, points)]
    groups = group_runs(runs, over, by)
    if by is not None and len(groups) < len(runs):
        views.append(_groups_view(groups, group_axes(runs, over), over, by, points))
    data = {
        "title": root.resolve().name,
        "made": f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        "colors": _formats.COLORS,
        "metrics": metrics,
        "views": views,
        "problems": [run.problem for run in runs if run.problem],
    }
    # Without a "<", no text of the user's can end the script element or open a comment in it.
    encoded = json.dumps(data, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")
    html, style, script = (
        resources.files(__package__).joinpath(f"page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    return Template(html).substitute(style=style, data=encoded, plotly=library, script=script)


def _plotly() -> str:
    try:
        from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]
    except ImportError as error:
        raise MissingExtraError(
            "The report needs Plotly: pip install plotly, or install steadyrun with its [report] "
            "extra."
        ) from error
    return str(get_plotlyjs())


def _runs_view(runs: Sequence[Summary], metrics: list[str], points: int) -> dict[str, Any]:
    keys, best = differing_settings(runs), _groups.own_metric(runs)
    rows = []
    for run, name in zip(runs, _select.names(runs), strict=True):
        last, curves = run.last_values(), read_curves(run)
        cells = [(name, None), (run.status, None), _number(run.step)]
        cells += [_setting(run.settings, key) for key in keys]
        cells += [_number(run.best and run.best["value"])] * bool(best)
        cells += [_number(last.get(key)) for key in metrics]
        lines = [
            {"metric": key, **_line(curves[key], stride, points)}
            for key, stride in _curves.strides(curves).items()
        ]
        rows.append({"name": name, "cells": cells, "lines": lines, "resumes": _curves.resumes(run)})
    columns = [("run", "name"), ("status", "status"), ("step", "number")]
    settings, numbers = (each.values() for each in column_headings(keys, metrics))
    columns += [(heading, "setting") for heading in settings]
    columns += [(heading, "number") for heading in [*[f"best {best}"] * bool(best), *numbers]]
    return {"label": "Runs", "noun": "runs", "columns": columns, "rows": rows}


def _groups_view(
    groups: Sequence[Group], keys: list[str], over: list[str], by: Measure, points: int
) -> dict[str, Any]:
    rows, best = [], _groups.winner(groups, by)
    for group in groups:
        cells = [_setting(group.settings, key) for key in keys]
        cells += [*map(_number, (group.mean, group.std, len(group.values))), (group.left_out, None)]
        bands = _curves.bands([point.run for point in group.counted], None, points)
        means = {key: _curves.Curve(band.steps, band.mean) for key, band in bands.items()}
        lines = [
            {"metric": key, "std": _values(bands[key].std), **_xy(means[key], stride)}
            for key, stride in _curves.strides(means).items()
        ]
        name = _formats.label(group.settings) or "mean"
        rows.append({"name": name, "cells": cells, "lines": lines, "best": group is best})
    columns = [(key, "setting") for key in keys]
    columns += [(name, "number") for name in (f"mean {by}", "std", "count")]
    label, columns = f"Over {' and '.join(over)}", [*columns, ("left out", "note")]
    return {"label": label, "noun": "settings", "columns": columns, "rows": rows}


def _line(curve: _curves.Curve, stride: float, points: int) -> dict[str, Any]:
    thin = _curves.thinned(curve, points)
    line = _xy(thin, stride)
    if len(thin.steps) < len(curve.steps):
        # What thinning keeps are extremes, so the page smooths the means of short stretches.
        width = math.ceil(2 * len(curve.steps) / points)
        starts, finite = np.arange(0, len(curve.steps), width), np.isfinite(curve.values)
        with np.errstate(invalid="ignore", over="ignore"):
            sums = np.add.reduceat(np.where(finite, curve.values, 0), starts)
            means = sums / np.add.reduceat(finite, starts, dtype=int)
        ends = curve.steps[np.minimum(starts + width, len(curve.steps)) - 1]
        line["means"] = _xy(_curves.Curve(ends, means), stride * width)
    return line


def _xy(curve: _curves.Curve, stride: float) -> dict[str, Any]:
    steps = [int(step) if math.isfinite(step) else None for step in curve.steps.tolist()]
    return {"x": steps, "y": _values(curve.values), "stride": stride}


def _values(values: _curves.Floats) -> list[float | None]:
    return [float(f"{v:.6g}") if math.isfinite(v) else None for v in values.tolist()]


def _number(value: Any) -> Cell:
    return format_number(value), _rank(value)


def _setting(settings: dict[str, Any], key: str) -> Cell:
    return (format_setting(settings[key]), _rank(settings[key])) if key in settings else ("", None)


def _rank(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and abs(value) < _formats.LIMIT else None
