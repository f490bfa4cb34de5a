"""Telling many curves apart: short names, and colours that do not repeat."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from steadyrun._report._curves import Floats
from steadyrun._report._formats import COLORS

_LONG_NAME, _SHORTEST_CUT = 36, 6  # in characters
# A value stays with its name, as in `opt=adam`, `lr_1e-05` and `resnet50`.
_PIECE = re.compile(
    r"(?:[^\W\d_]{1,16}[=_-]?)?\d{1,16}(?:\.\d+)?(?:e[-+]?\d+)?|(?:[^\W\d_]{1,16}=?){1,2}|.", re.S
)
# From linear sRGB to cone responses, and from their cube roots to Oklab.
_CONES = [[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]]
_OKLAB = [[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]]


def short_names(names: Sequence[str]) -> list[str]:
    """Long names keep the pieces at which they part from others, and have `…` for the rest."""
    if len(names) < 2 or max(map(len, names)) <= _LONG_NAME:
        return list(names)
    pieces = [_PIECE.findall(name) for name in names]
    followers: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
    for own in pieces:
        for index, piece in enumerate([*own, ""]):
            followers[tuple(own[:index])].add(piece)

    def shortened(own: list[str]) -> str:
        def tells(index: int) -> bool:
            is_start_of_another = index == len(own) - 1 and len(followers[tuple(own)]) > 1
            return len(followers[tuple(own[:index])]) > 1 or is_start_of_another

        parts = []
        for is_kept, indices in itertools.groupby(range(len(own)), tells):
            text = "".join(own[index] for index in indices)
            parts.append(text if is_kept or len(text) < _SHORTEST_CUT else "…")
        return "".join(parts)

    # A short name stays whole, unless it is short only by the luck of its numbers.
    short = [
        name if len(name) < _LONG_NAME * 2 / 3 else shortened(own)
        for name, own in zip(names, pieces, strict=True)
    ]
    return short if len(set(short)) == len(set(names)) else list(names)


def distinct_colors(count: int) -> list[str]:
    """`COLORS`, and then each time the one that looks least like all before it."""
    levels = [f"{level:02x}" for level in range(16, 256, 12)]
    colors = [*COLORS, *("#" + "".join(rgb) for rgb in itertools.product(levels, repeat=3))]
    looks = _oklab(colors)
    is_legible = (looks[:, 0] > 0.5) & (looks[:, 0] < 0.8)  # on white and on black
    distance = np.where(is_legible & (np.hypot(looks[:, 1], looks[:, 2]) < 0.22), np.inf, 0)
    chosen: list[int] = []
    for turn in range(count):
        chosen.append(turn if turn < len(COLORS) else int(distance.argmax()))
        distance = np.minimum(distance, np.linalg.norm(looks - looks[chosen[-1]], axis=1))
    return [colors[index] for index in chosen]


def _oklab(colors: Sequence[str]) -> Floats:
    rgb = np.array([list(bytes.fromhex(color[1:])) for color in colors]) / 255
    looks: Floats = np.cbrt(rgb**2.2 @ np.transpose(_CONES)) @ np.transpose(_OKLAB)
    return looks
