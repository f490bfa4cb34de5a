"""Tensors that are split over ranks, of which the leader hears only a summary.

A rank's shards fall into bundles: those of one tracked object that are split over the same ranks.
Together, those ranks hold one copy of the bundle. Under HSDP there are several equal copies, and
ranks that hold the same part of them, the twins, share its writing. A copy that differs, as
another stage of a pipeline does, is stored on its own.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from steadyrun._format import Entry, digest
from steadyrun._tensors import Content, Leaf, balanced, dtype_name
from steadyrun.dist import Team
from steadyrun.errors import StateError

Ranks = tuple[int, ...]


class _Summary(NamedTuple):
    """One rank's part of a bundle."""

    outline: str  # the hash of the tensors' keys, dtypes and whole shapes
    home: int  # the lowest rank of the copy
    contents: str  # a hash too
    volume: int  # see `_volume`


class ShardedTensors:
    def __init__(self, leaves: dict[Content, Leaf], team: Team) -> None:
        """Make it on all ranks together."""
        self._team = team
        bundles: dict[tuple[object, bool, frozenset[int]], dict[Content, Leaf]] = defaultdict(dict)
        for content, leaf in leaves.items():
            bundles[leaf.places[0][0], leaf.own, leaf.holders][content] = leaf
        self._bundles: dict[str, dict[Content, Leaf]] = {}
        outlines, summaries = {}, []
        for (*_, holders), bundle in bundles.items():
            shapes = sorted({(c.key, dtype_name(c.dtype), c.whole) for c in bundle})
            outlines[outline := _hash(shapes)] = shapes
            self._bundles[outline] = bundle
            contents = _hash(sorted((c.key, c.offset, c.shape, c.hash) for c in bundle))
            volume = sum(_volume(c.key, c.shape) for c in bundle)
            summaries.append(_Summary(outline, min(holders), contents, volume))
        self._outlines = {_hash(shapes): shapes for shapes, _ in team.collect_distinct(outlines)}
        self._summaries = team.collect(summaries)
        self.entries: list[tuple[dict[str, Entry], Ranks]] = []  # on the leader, lowest ranks first
        self.twins: list[Ranks] = []  # likewise
        self.exist, is_whole, self._turns = team.on_leader(self._compare)
        if not is_whole:
            self._name_what_is_not_whole()

    def _compare(self) -> tuple[bool, bool, dict[str, dict[int, tuple[int, int]]]]:
        """The last result has, by outline and rank, a twin's number and how many there are."""
        copies: dict[tuple[str, int], dict[int, _Summary]] = defaultdict(dict)
        for rank, summaries in enumerate(self._summaries):
            for summary in summaries:
                copies[summary.outline, summary.home][rank] = summary
        volumes = {
            outline: sum(_volume(key, whole) for key, _, whole in shapes)
            for outline, shapes in self._outlines.items()
        }
        alike: dict[tuple[str, ...], list[Ranks]] = defaultdict(list)
        for (outline, _), parts in copies.items():
            if sum(part.volume for part in parts.values()) != volumes[outline]:
                return True, False, {}
            alike[(outline, *(part.contents for part in parts.values()))].append(tuple(parts))
        turns: dict[str, dict[int, tuple[int, int]]] = defaultdict(dict)
        for (outline, *_), equal in alike.items():
            shapes = self._outlines[outline]
            entries = {key: Entry(dtype, whole, [], indexed=True) for key, dtype, whole in shapes}
            self.entries.append((entries, tuple(sorted(rank for one in equal for rank in one))))
            for twins in zip(*equal, strict=True) if len(equal) > 1 else ():
                self.twins.append(twins)
                turns[outline] |= {rank: (turn, len(twins)) for turn, rank in enumerate(twins)}
        return bool(copies), True, dict(turns)

    def _name_what_is_not_whole(self) -> None:
        held: Counter[tuple[str, int, int]] = Counter()
        for bundle in self._bundles.values():
            for content, leaf in bundle.items():
                tensor = content.key, min(leaf.holders), math.prod(content.whole)
                held[tensor] += math.prod(content.shape)
        totals: Counter[tuple[str, int, int]] = Counter()
        for sizes in self._team.exchange(held):
            totals.update(sizes)
        keys = [key for (key, _, whole), size in totals.items() if size != whole]
        what = f"of {keys[0]} " if keys else ""
        raise StateError(f"The shards {what}that the ranks hold do not add up to it.")

    def to_write(self) -> dict[Content, Leaf]:
        """By this rank."""
        mine: dict[Content, Leaf] = {}
        for outline, bundle in self._bundles.items():
            turn, twins = self._turns.get(outline, {}).get(self._team.rank, (0, 1))
            writers = balanced(bundle.values(), twins) if twins > 1 else {}
            mine |= {c: leaf for c, leaf in bundle.items() if writers.get(c.key, 0) == turn}
        return mine


def _hash(value: object) -> str:
    return digest(ascii(value).encode())


def _volume(key: str, shape: tuple[int, ...]) -> int:
    """Weighted by the key, so that in a sum one tensor's excess cannot fill another's gap."""
    return int(digest(key.encode()), 16) * math.prod(shape)
