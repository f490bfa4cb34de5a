"""Curves, bands and heatmaps, drawn by matplotlib."""

from __future__ import annotations

import io
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from steadyrun._changes import UNSET
from steadyrun._report import _curves, _formats, _select
from steadyrun._report._curves import read_curves
from steadyrun._report._formats import format_number, format_setting
from steadyrun._report._groups import Group, Measure, winner
from steadyrun._report._summary import Summary
from steadyrun.config import mixed_order
from steadyrun.errors import MissingExtraError

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.colors import Normalize
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.patches import Rectangle
    from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator
except ImportError as error:
    raise MissingExtraError(
        "Plots need matplotlib: pip install matplotlib, or install steadyrun with its [plot] extra."
    ) from error

_POINTS = 2000  # a curve: two for each pixel across
_LEGEND = 30  # entries; more would leave no room for the curves
_FACETS = 24
_INK, _GREY, _FAINT = "#1f2430", "#6b7280", "#e8eaee"
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a run's name may hold dollar signs
    "text.usetex": False,
    "text.color": _INK,
    "font.size": 9,
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.labelcolor": _GREY,
    "axes.edgecolor": "#c5c9d1",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": _FAINT,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "savefig.dpi": 180,
    "savefig.bbox": "tight",
    "savefig.pad_inches": 0.15,
}


def styled() -> AbstractContextManager[None]:
    """Figures are made and rendered inside this."""
    return matplotlib.rc_context(_STYLE)


def render_figure(figure: Figure, format: str) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format=format)
    return stream.getvalue()


def curves_figure(
    runs: Sequence[Summary], metrics: Sequence[str], smooth: float, log: bool
) -> Figure:
    figure, panels = _curve_panels(metrics)
    legend, marks = [], set()
    for run, name, look in zip(runs, _select.names(runs), _looks(), strict=False):
        status = "" if run.status == "finished" else f" ({run.status})"
        legend.append((name + status, look))
        history = read_curves(run, metrics)
        for key, curve in _curves.smoothed(history, smooth).items():
            axes = panels[key]
            if smooth:
                raw = _curves.thinned(history[key], _POINTS)
                axes.plot(*raw, color=look["color"], alpha=0.18, linewidth=0.7)
            axes.plot(*_curves.thinned(curve, _POINTS), **look, **_dots(curve.values))
            for step in _curves.resumes(run):
                axes.axvline(step, color=look["color"], linestyle=":", linewidth=1)
                marks.add("resumed")
            if (bad := ~np.isfinite(curve.values)).any():
                first, top = curve.steps[bad.argmax()], axes.get_xaxis_transform()
                axes.plot(first, 1, "x", color=look["color"], transform=top, clip_on=False)
                marks.add("first NaN or inf")
    if log:
        _log_scales(panels)
    signs: dict[str, Any] = {"resumed": {"ls": ":"}, "first NaN or inf": {"ls": "", "marker": "x"}}
    _legend(figure, legend, [(mark, {"color": _GREY, **signs[mark]}) for mark in sorted(marks)])
    return figure


def bands_figure(
    groups: Sequence[Group], metrics: Sequence[str], smooth: float, log: bool
) -> Figure:
    figure, panels = _curve_panels(metrics)
    legend = []
    for group, look in zip(groups, _looks(), strict=False):
        runs = [point.run for point in group.counted]
        note = f"n={len(runs)}" + (f"; left out: {group.left_out}" if group.left_out else "")
        name = f"{_formats.label(group.settings) or 'mean'}  ({note})"
        legend.append((name, look if runs else {"linestyle": ""}))
        for key, (steps, mean, std) in _curves.bands(runs, metrics, _POINTS, smooth).items():
            shade = {"color": look["color"], "alpha": 0.16, "linewidth": 0}
            panels[key].fill_between(steps, mean - std, mean + std, **shade)
            panels[key].plot(steps, mean, **look, **_dots(mean))
    if log:
        _log_scales(panels)
    _legend(figure, legend, [("± 1 standard deviation", {"color": _FAINT, "linewidth": 8})])
    return figure


def heatmap_figure(groups: Sequence[Group], by: Measure, x: str, y: str) -> Figure:
    """A cell for each pair of values, and a panel for each value of any further setting."""
    groups = [group for group in groups if group.settings]  # a damaged run has no place
    columns, rows = _ticks(groups, x), _ticks(groups, y)
    facets: dict[str, list[Group]] = {}
    for group in groups:
        rest = {key: value for key, value in group.settings.items() if key not in (x, y)}
        facets.setdefault(_formats.label(rest), []).append(group)
    if len(facets) > _FACETS:
        raise ValueError(
            f"That would be {len(facets)} heatmaps, such as one for {next(iter(facets))}. Fix the "
            "other settings with --where, or average over them with --over."
        )
    figure, panels = _grid(len(facets), 1.6 + 1.2 * len(columns), 1.1 + 0.75 * len(rows))
    means = [mean for group in groups if (mean := group.mean) is not None]
    scale = Normalize(min(means, default=0), max(means, default=1))
    colors = matplotlib.colormaps["YlGnBu_r" if by.mode == "min" else "YlGnBu"]
    best = winner(groups, by)
    for axes, (title, members) in zip(panels, facets.items(), strict=True):
        for group in members:
            left, low = (
                list(ticks).index(_select.Alike(group.settings.get(key, UNSET)))
                for ticks, key in ((columns, x), (rows, y))
            )
            fill = (0.95, 0.95, 0.96) if group.mean is None else colors(scale(group.mean))[:3]
            _cell(axes, left, low, group, fill, group is best)
        axes.set_xticks(range(len(columns)), list(columns.values()))
        axes.set_yticks(range(len(rows)), list(rows.values()))
        axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(-0.5, len(rows) - 0.5))
        axes.set(xlabel=_formats.printable(x), ylabel=_formats.printable(y))
        axes.set_title(_formats.printable(f"{by}  {title}"))
        axes.tick_params(length=0, labelcolor=_INK)
        axes.spines[:].set_visible(False)
    bar = figure.colorbar(matplotlib.cm.ScalarMappable(scale, colors), ax=panels, aspect=25)
    bar.ax.spines[:].set_visible(False)
    return figure


def _cell(axes: Axes, x: int, y: int, group: Group, fill: Sequence[float], best: bool) -> None:
    axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, fc=fill, ec="white", linewidth=2))
    ink = "white" if np.dot(fill, (0.299, 0.587, 0.114)) < 0.55 else _INK
    spread = "" if group.std is None else f"± {format_number(group.std, 2)}  "
    notes = [f"{spread}n={len(group.values)}"] * bool(group.values)
    note = "\n".join([*notes, *filter(None, [group.left_out])])
    if group.mean is None:
        axes.text(x, y, note.replace(", ", "\n"), ha="center", va="center", color=_GREY, size=8)
        return
    mean = format_number(group.mean) + " ★" * best
    axes.text(x, y + 0.02, mean, ha="center", va="bottom", color=ink, size=10, weight="bold")
    axes.text(x, y - 0.04, note, ha="center", va="top", color=ink, size=7)


def _ticks(groups: Sequence[Group], key: str) -> dict[_select.Alike, str]:
    values = sorted((group.settings.get(key, UNSET) for group in groups), key=mixed_order)
    return {
        _select.Alike(v): str(v) if v is UNSET else _formats.printable(format_setting(v))
        for v in values
    }


def _grid(count: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    across = 2 if count == 4 else min(count, 3)
    down = math.ceil(count / across)
    figure = Figure((across * width, down * height), layout="constrained")
    return figure, [figure.add_subplot(down, across, index + 1) for index in range(count)]


def _curve_panels(metrics: Sequence[str]) -> tuple[Figure, dict[str, Axes]]:
    figure, panels = _grid(len(metrics), *((6.4, 3.8) if len(metrics) == 1 else (4.6, 3.2)))
    for key, axes in zip(metrics, panels, strict=True):
        axes.set_title(_formats.printable(key))
        axes.set_xlabel("step")
        axes.grid()
        if axes is not panels[0]:
            axes.sharex(panels[0])
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure, dict(zip(metrics, panels, strict=True))


def _log_scales(panels: dict[str, Axes]) -> None:
    for key, axes in panels.items():
        drawn = [line for line in axes.lines if line.get_transform() is axes.transData]
        if any((np.asarray(line.get_ydata()) > 0).any() for line in drawn):
            _log_scale(axes)
        else:
            warnings.warn(f"{key} has no positive value, so its axis is linear.", stacklevel=1)


def _log_scale(axes: Axes) -> None:
    """With plain numbers: matplotlib's own labels are mathtext, which is switched off."""

    def minor(value: float, _: int) -> str:
        low, high = axes.get_ylim()
        roomy = high < 5 * low or (high < 50 * low and f"{value:.0e}"[0] in "25")
        return f"{value:g}" if roomy else ""

    axes.set_yscale("log", nonpositive="mask")
    axes.autoscale(axis="y")  # marking a resume has settled the limits on the linear scale
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(FuncFormatter(minor))


def _looks() -> Iterator[dict[str, Any]]:
    dashes = itertools.cycle(["-", "--", "-."])
    return ({"color": color, "linestyle": dash} for dash in dashes for color in _formats.COLORS)


def _dots(values: _curves.Floats) -> dict[str, Any]:
    return {"marker": "o", "markersize": 3} if np.isfinite(values).sum() <= 20 else {}


def _legend(figure: Figure, lines: list[tuple[str, Any]], signs: list[tuple[str, Any]]) -> None:
    more = [(f"and {len(lines) - _LEGEND} more", {"linestyle": ""})] * (len(lines) > _LEGEND)
    entries = [*lines[:_LEGEND], *more, *signs]
    inches = 0.7 + 0.07 * max(len(name) for name, _ in entries)
    legend = figure.legend(
        [Line2D([], [], **look) for _, look in entries],
        ["."] * len(entries),
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        ncols=max(1, int(figure.get_figwidth() / inches)),
    )
    # Named afterwards, since matplotlib drops a label that starts with an underscore.
    for text, (name, _) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(_formats.printable(name))
