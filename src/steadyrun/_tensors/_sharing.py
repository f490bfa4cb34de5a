"""Equal tensors are written once, by one of the ranks that hold them. Only a hash says equal."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable

from steadyrun._format import Entry, digest
from steadyrun._tensors._files import Content, Written
from steadyrun._tensors._memory import dtype_name
from steadyrun._tensors._snapshot import Leaf
from steadyrun.errors import StateError

Tensors = dict[str, Entry]


def choose_writers(offers: list[list[Content]], leaders: dict[Content, Leaf]) -> list[bytes]:
    """For each rank, a flag for each content that it offered: whether it is the one to write it.

    The choice must not move between saves, or the files of frozen tensors would change.
    """
    holders: dict[Content, list[int]] = defaultdict(list)
    for rank, offer in enumerate(offers):
        for content in offer:
            holders[content].append(rank)
    preferred = _balanced((leaf for leaf in leaders.values() if leaf.is_replica), len(offers))

    def writer(key: str, ranks: list[int]) -> int:
        if preferred.get(key) in ranks:
            return preferred[key]
        return ranks[int(digest(key.encode()), 16) % len(ranks)]

    writers = {content: writer(content.key, ranks) for content, ranks in holders.items()}
    return [bytes(writers[c] == rank for c in offer) for rank, offer in enumerate(offers)]


def _balanced(leaves: Iterable[Leaf], ranks: int) -> dict[str, int]:
    """A rank for each key, so that all get about as many bytes."""
    chosen, loads = {}, [(0, rank) for rank in range(ranks)]
    for leaf in sorted(leaves, key=lambda leaf: (not leaf.frozen, -leaf.tensor.nbytes, leaf.key)):
        load, chosen[leaf.key] = loads[0]
        heapq.heapreplace(loads, (load + leaf.tensor.nbytes, chosen[leaf.key]))
    return chosen


def lay_out(
    offers: list[list[Content]], homes: list[dict[str, int]], files: list[Written]
) -> tuple[Tensors, list[Tensors]]:
    """Each tensor as the lowest ranks hold it, and for each rank those that it holds otherwise.

    `homes` has each rank's meshes by their lowest rank, where that is not 0. Two stages of a
    pipeline may use one key, and the shards of one must not fill the gaps in the other's.
    """
    pieces = {content: written.piece(content) for written in files for content in written.spans}
    boxes: dict[object, dict[object, Content]] = defaultdict(dict)
    firsts: dict[str, object] = {}
    for offer, home in zip(offers, homes, strict=True):
        for content in offer:
            tensor = _tensor_of(content), home.get(content.key, 0)
            firsts.setdefault(content.key, tensor)
            boxes[tensor].setdefault(_box_of(content), content)

    def entry(parts: dict[object, Content]) -> Entry:
        key, _, dtype, _, _, whole = next(iter(parts.values()))
        found = Entry(dtype_name(dtype), whole, [pieces[c] for c in parts.values()])
        if not found.is_covered:
            raise StateError(f"The shards of {key} that the ranks hold do not add up to it.")
        return found

    usual = {key: boxes[tensor] for key, tensor in firsts.items()}
    unusual = {t for t, parts in boxes.items() if parts != usual[next(iter(parts.values())).key]}

    def own(offer: list[Content], home: dict[str, int]) -> Tensors:
        found: dict[str, dict[object, Content]] = {}
        for content in offer:
            tensor, box = (_tensor_of(content), home.get(content.key, 0)), _box_of(content)
            if tensor in unusual or boxes[tensor][box] != content:
                found[content.key] = found.get(content.key, boxes[tensor]) | {box: content}
        return {key: entry(parts) for key, parts in found.items()}

    return {key: entry(parts) for key, parts in usual.items()}, list(map(own, offers, homes))


def _tensor_of(content: Content) -> object:
    return content.key, content.dtype, content.whole


def _box_of(content: Content) -> object:
    return content.offset, content.shape
