"""A curve drawn with Braille characters, which give a terminal two by four dots a cell."""

from __future__ import annotations

import numpy as np
from rich.text import Text

from steadyrun._report import Curve, Floats, format_number
from steadyrun.cli._output import text

_HEIGHT = 6  # lines
_DOTS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])


def draw_chart(key: str, curve: Curve, width: int, steps: tuple[float, float]) -> Text:
    """With its name, its last value and its axes."""
    chart = text("") + text(key, "bold") + f"  {format_number(curve.values[-1])}"
    finite = np.isfinite(curve.values)
    if not finite.all():
        chart.append(f"  first NaN or inf at step {curve.steps[finite.argmin()]:,.0f}", "red")
    if finite.any():
        curve = Curve(curve.steps[finite], curve.values[finite])
        high, low = format_number(curve.values.max()), format_number(curve.values.min())
        margin = max(len(high), len(low), 6)
        room = max(width - margin - 2, 8)
        labels = [high, *[""] * (_HEIGHT - 2), low]
        for label, line in zip(labels, draw_braille(curve, room, _HEIGHT, steps), strict=True):
            chart.append(f"\n{label:>{margin}} {'┤' if label else '│'}", "dim")
            chart.append(line, "cyan")
        first, final = (f"{step:,.0f}" for step in steps)
        chart.append(f"\n{'':{margin + 2}}{first}{final.rjust(room - len(first))}", "dim")
    return chart


def draw_braille(curve: Curve, width: int, height: int, steps: tuple[float, float]) -> list[str]:
    """Lines of text that span `steps`, and the curve's values from lowest to highest.

    The values must be finite. Each column of dots reaches every value in it, so no spike is lost.
    """
    x = _scaled(curve.steps, *steps) * (2 * width - 1)
    y = (1 - _scaled(curve.values, curve.values.min(), curve.values.max())) * (4 * height - 1)
    columns = np.rint(x).astype(int)
    dots = np.zeros((4 * height, 2 * width), int)
    for column in range(columns[0], columns[-1] + 1):
        start, end = np.searchsorted(columns, [column, column + 1])
        edges = np.interp([column - 0.5, column + 0.5], x, y)
        reached = np.rint(np.concatenate([y[start:end], edges])).astype(int)
        dots[reached.min() : reached.max() + 1, column] = 1
    cells = (dots.reshape(height, 4, width, 2) * _DOTS[:, None, :]).sum((1, 3))
    return ["".join(chr(0x2800 + cell) if cell else " " for cell in line) for line in cells]


def _scaled(values: Floats, low: float, high: float) -> Floats:
    return (values - low) / (high - low) if high > low else np.full_like(values, 0.5)
