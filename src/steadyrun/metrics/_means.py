"""Each metric's mean over the rows of an epoch. The sums are exact, so a resume cannot show."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from steadyrun._format import Sum
from steadyrun.metrics._history import Row


@dataclass
class Means:
    after: int  # rows up to this step are counted already, or belong to an earlier epoch
    sums: dict[str, Sum] = field(default_factory=dict)

    def including(self, rows: Iterable[Row]) -> Means:
        after, columns = self.after, defaultdict(list)
        for row in rows:
            if row["step"] > after:
                after = row["step"]
                for key, value in row.items():
                    columns[key].append(value)
        sums = dict(self.sums)
        for key in filter("step".__ne__, columns):
            old = sums.get(key, Sum(0, []))
            sums[key] = Sum(old.count + len(columns[key]), _compact(old.parts + columns[key]))
        return Means(after, sums)

    def values(self) -> dict[str, float]:
        return {key: math.fsum(total.parts) / total.count for key, total in self.sums.items()}


def _compact(terms: list[float]) -> list[float]:
    """A few floats with the same exact sum: the rounded sum, then what rounding left, and so on."""
    parts: list[float] = []
    try:
        while (rest := math.fsum(terms)) and math.isfinite(rest):
            parts.append(rest)
            terms.append(-rest)
    except ValueError:  # both infinities
        return [math.nan]
    except OverflowError:
        return [math.inf if max(terms, key=abs) > 0 else -math.inf]
    return [rest] if rest else parts
