"""Equal tensors are written once, by one of the ranks that hold them. Only a hash says equal."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from steadyrun._format import Entry, digest
from steadyrun._tensors._files import Content, Written
from steadyrun._tensors._memory import dtype_name
from steadyrun._tensors._snapshot import Leaf
from steadyrun.errors import StateError

Tensors = dict[str, Entry]


class Offer(NamedTuple):
    """Whole tensors that each of `ranks` holds, so that a thousand replicas cost as much as one."""

    contents: list[Content]
    ranks: tuple[int, ...]


def choose_writers(
    offers: list[Offer], leaders: Iterable[Leaf], ranks: int
) -> dict[int, set[tuple[str, tuple[int, ...]]]]:
    """For each rank, the key and offset of each content that it is to write.

    The choice must not move between saves, or the files of frozen tensors would change.
    """
    holders: dict[Content, list[tuple[int, ...]]] = defaultdict(list)
    for offer in offers:
        for content in offer.contents:
            holders[content].append(offer.ranks)
    preferred = balanced((leaf for leaf in leaders if leaf.is_replica), ranks)
    duties = defaultdict(set)
    for content, groups in holders.items():
        able = groups[0] if len(groups) == 1 else sorted(r for group in groups for r in group)
        if (writer := preferred.get(content.key, -1)) not in able:
            writer = able[int(digest(content.key.encode()), 16) % len(able)]
        duties[writer].add((content.key, content.offset))
    return dict(duties)


def balanced(leaves: Iterable[Leaf], ranks: int) -> dict[str, int]:
    """A rank for each key, so that all get about as many bytes."""
    chosen, loads = {}, [(0, rank) for rank in range(ranks)]
    for leaf in sorted(leaves, key=lambda leaf: (not leaf.frozen, -leaf.tensor.nbytes, leaf.key)):
        load, chosen[leaf.key] = loads[0]
        heapq.heapreplace(loads, (load + leaf.tensor.nbytes, chosen[leaf.key]))
    return chosen


def lay_out(offers: list[Offer], files: list[Written]) -> Iterator[tuple[Tensors, tuple[int, ...]]]:
    """Each offer's tensors as they are stored, with its ranks."""
    pieces = {content: written.piece(content) for written in files for content in written.spans}
    for offer in offers:
        tensors: Tensors = {}
        for content in offer.contents:
            entry = Entry(dtype_name(content.dtype), content.whole, [])
            tensors.setdefault(content.key, entry).pieces.append(pieces[content])
        for key, entry in tensors.items():
            if not entry.is_covered:
                raise StateError(f"The shards of {key} that the ranks hold do not add up to it.")
        yield tensors, offer.ranks
