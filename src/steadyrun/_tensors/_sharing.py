"""Equal tensors are written once, by one of the ranks that hold them. Only a hash says equal."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from steadyrun._format import Entry, digest
from steadyrun._tensors._files import Content, Written
from steadyrun._tensors._memory import dtype_name
from steadyrun._tensors._snapshot import Leaf
from steadyrun.errors import StateError

Tensors = dict[str, Entry]
_Boxes = dict[object, Content]


class Offer(NamedTuple):
    """Contents that each of `ranks` holds, so that a thousand replicas cost as much as one."""

    # Each with the lowest rank of its mesh. Two stages of a pipeline may use one key, and the
    # shards of one must not fill the gaps in the other's.
    contents: dict[Content, int]
    ranks: list[int]


def choose_writers(
    offers: list[Offer], leaders: Iterable[Leaf], ranks: int
) -> dict[int, set[tuple[str, tuple[int, ...]]]]:
    """For each rank, the key and offset of each content that it is to write.

    The choice must not move between saves, or the files of frozen tensors would change.
    """
    holders: dict[Content, list[list[int]]] = defaultdict(list)
    for offer in offers:
        for content in offer.contents:
            holders[content].append(offer.ranks)
    preferred = _balanced((leaf for leaf in leaders if leaf.is_replica), ranks)
    duties = defaultdict(set)
    for content, groups in holders.items():
        able = groups[0] if len(groups) == 1 else sorted(r for group in groups for r in group)
        if (writer := preferred.get(content.key, -1)) not in able:
            writer = able[int(digest(content.key.encode()), 16) % len(able)]
        duties[writer].add((content.key, content.offset))
    return dict(duties)


def _balanced(leaves: Iterable[Leaf], ranks: int) -> dict[str, int]:
    """A rank for each key, so that all get about as many bytes."""
    chosen, loads = {}, [(0, rank) for rank in range(ranks)]
    for leaf in sorted(leaves, key=lambda leaf: (not leaf.frozen, -leaf.tensor.nbytes, leaf.key)):
        load, chosen[leaf.key] = loads[0]
        heapq.heapreplace(loads, (load + leaf.tensor.nbytes, chosen[leaf.key]))
    return chosen


def lay_out(offers: list[Offer], files: list[Written]) -> tuple[Tensors, dict[int, Tensors]]:
    """Each tensor as the lowest ranks hold it, and for other ranks those that they hold otherwise.

    `offers` are in the order of their lowest ranks.
    """
    pieces = {content: written.piece(content) for written in files for content in written.spans}
    boxes: dict[object, _Boxes] = defaultdict(dict)
    usual: dict[str, _Boxes] = {}
    for offer in offers:
        for content, home in offer.contents.items():
            parts = boxes[_tensor_of(content, home)]
            parts.setdefault(_box_of(content), content)
            usual.setdefault(content.key, parts)

    def entry(parts: _Boxes) -> Entry:
        key, _, dtype, _, _, whole = next(iter(parts.values()))
        found = Entry(dtype_name(dtype), whole, [pieces[c] for c in parts.values()])
        if not found.is_covered:
            raise not_covered(key)
        return found

    unusual = {t for t, parts in boxes.items() if parts != usual[next(iter(parts.values())).key]}
    own: dict[int, Tensors] = defaultdict(dict)
    for offer in offers:
        found: dict[str, _Boxes] = {}
        for content, home in offer.contents.items():
            tensor, box = _tensor_of(content, home), _box_of(content)
            if tensor in unusual or boxes[tensor][box] != content:
                found[content.key] = found.get(content.key, boxes[tensor]) | {box: content}
        entries = {key: entry(parts) for key, parts in found.items()}
        for rank in offer.ranks if entries else ():
            own[rank] |= entries
    return {key: entry(parts) for key, parts in usual.items()}, dict(own)


def not_covered(key: str) -> StateError:
    return StateError(f"The shards of {key} that the ranks hold do not add up to it.")


def _tensor_of(content: Content, home: int) -> object:
    return content.key, content.dtype, content.whole, home


def _box_of(content: Content) -> object:
    return content.offset, content.shape
