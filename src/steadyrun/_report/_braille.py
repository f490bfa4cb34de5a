"""A curve drawn with Braille characters, which give a terminal two by four dots a cell."""

from __future__ import annotations

import numpy as np

from steadyrun._report._curves import Curve, Floats

_DOTS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])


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
