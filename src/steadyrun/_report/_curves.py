"""A run's metrics as arrays: reading, smoothing, thinning, and averaging over runs."""

from __future__ import annotations

import itertools
import math
from array import array
from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadyrun._report._formats import LIMIT
from steadyrun._report._summary import Summary

Floats = NDArray[np.float64]


class Curve(NamedTuple):
    steps: Floats
    values: Floats


class Band(NamedTuple):
    steps: Floats
    mean: Floats
    std: Floats


def read_curves(run: Summary, keys: Collection[str] | None = None) -> dict[str, Curve]:
    """Each metric, at 16 bytes a value. Damage ends the curves, and becomes the run's `problem`."""
    pairs: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
    for row in run.history():
        step = row.pop("step")
        for key, value in row.items():
            if keys is None or key in keys:
                pairs[key].extend((_float(step), _float(value)))
    return {key: Curve(*np.frombuffer(flat).reshape(-1, 2).T) for key, flat in pairs.items()}


def _float(value: float) -> float:
    return math.inf if value > LIMIT else -math.inf if value < -LIMIT else value


def resumes(run: Summary) -> list[int]:
    """The steps from which an attempt went on, less those that a rollback has since undone.

    Rerunning a finished run is no resume.
    """
    ends = run.step if run.status == "finished" else None
    starts = set()
    for attempt in run.attempts:
        start, began = attempt.get("from_step"), _seconds(attempt.get("started", ""))
        later = (back for back in run.rollbacks if _seconds(back["time"]) > began)
        if start and start != ends and all(start <= back["to_step"] for back in later):
            starts.add(start)
    return sorted(starts)


def _seconds(stamp: str) -> float:
    try:
        return datetime.fromisoformat(stamp).timestamp()
    except (ValueError, OverflowError):
        return math.nan


def strides(curves: dict[str, Curve]) -> dict[str, float]:
    """How many values of the densest metric there are to one of each."""
    densest = max((len(curve.steps) for curve in curves.values()), default=0)
    return {key: densest / len(curve.steps) for key, curve in curves.items()}


def smoothed(curves: dict[str, Curve], weight: float) -> dict[str, Curve]:
    """All over the same stretch of steps, or a metric logged once an epoch would lag by epochs."""
    return {key: _average(curves[key], weight**stride) for key, stride in strides(curves).items()}


def _average(curve: Curve, weight: float) -> Curve:
    """An exponential moving average without the bias of its start. It steps over NaN."""
    if not weight:
        return curve
    finite = np.isfinite(curve.values)
    count = int(finite.sum())
    sums = itertools.accumulate(curve.values[finite].data, lambda total, v: weight * total + v)
    means = np.fromiter(sums, float, count) / np.cumsum(weight ** np.arange(count))
    values = curve.values.copy()
    # Rounding must not make a constant waver: its axis would blow that up to the full height.
    low, high = values.min(initial=np.inf, where=finite), values.max(initial=-np.inf, where=finite)
    values[finite] = means.clip(low, high)
    return Curve(curve.steps, values)


def thinned(curve: Curve, points: int) -> Curve:
    kept = _extremes(curve.values, points)
    return Curve(curve.steps[kept], curve.values[kept])


def stretch_means(curve: Curve, width: int) -> Curve:
    """The mean of the finite values among each `width`, at the last of their steps."""
    starts, finite = np.arange(0, len(curve.steps), width), np.isfinite(curve.values)
    with np.errstate(invalid="ignore", over="ignore"):
        sums = np.add.reduceat(np.where(finite, curve.values, 0), starts)
        means = sums / np.add.reduceat(finite, starts, dtype=int)
    return Curve(curve.steps[np.minimum(starts + width, len(curve.steps)) - 1], means)


def _extremes(values: Floats, points: int) -> NDArray[np.intp]:
    """About `points` indices: both ends, and each stretch's lowest, highest and first NaN."""
    if len(values) <= points:
        return np.arange(len(values))
    kept, width = {0, len(values) - 1}, math.ceil(2 * len(values) / points)
    for start in range(0, len(values), width):
        stretch = values[start : start + width]
        finite = np.isfinite(stretch)
        kept.add(start + int(np.where(finite, stretch, np.inf).argmin()))
        kept.add(start + int(np.where(finite, stretch, -np.inf).argmax()))
        if not finite.all():
            kept.add(start + int(finite.argmin()))
    return np.array(sorted(kept))


def band(curves: Sequence[Curve], points: int) -> Band:
    """Mean and standard deviation over the steps that all the curves span, so over all of them."""
    steps = max((curve.steps for curve in curves), key=len)
    first, last = max(c.steps[0] for c in curves), min(c.steps[-1] for c in curves)
    steps = steps[(first <= steps) & (steps <= last)]
    with np.errstate(invalid="ignore", over="ignore"):
        values = np.stack([np.interp(steps, *curve) for curve in curves])
        mean = values.mean(0)
        std = values.std(0, ddof=1) if len(curves) > 1 else np.zeros_like(mean)
        kept = np.union1d(_extremes(mean - std, points // 2), _extremes(mean + std, points // 2))
    return Band(steps[kept], mean[kept], std[kept])


def bands(
    runs: Sequence[Summary], keys: Collection[str] | None, points: int, smooth: float = 0.0
) -> dict[str, Band]:
    """A band for each metric that all of `runs` logged."""
    histories = [smoothed(read_curves(run, keys), smooth) for run in runs]
    shared = [key for first in histories[:1] for key in first if all(key in h for h in histories)]
    return {key: band([history[key] for history in histories], points) for key in shared}
