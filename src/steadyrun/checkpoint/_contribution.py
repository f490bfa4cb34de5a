"""One rank's part in a save, and how the leader makes a manifest of all of them.

The leader's work must not grow with ranks times tensors. So it never hears of a shard that only one
rank holds, which goes into that rank's own index; and of what ranks hold alike, it hears once.
"""

from __future__ import annotations

import json
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from steadyrun import paths
from steadyrun._format import Entry, File, Json, Manifest, Meta, Shards, View, digest, write_index
from steadyrun._tensors import (
    Content,
    History,
    Leaf,
    Offer,
    Snapshot,
    Written,
    choose_writers,
    dtype_name,
    hash_leaves,
    lay_out,
    not_covered,
    write_leaves,
)
from steadyrun.dist import Team, attempt, unwrap


class _Report(NamedTuple):
    state: Json  # the top-level objects that differ from the leader's
    written: list[Written]  # without the spans that are in the index
    indexes: dict[str, File]  # its own, if it has one


class Contribution:
    """All ranks call `offer`, `write` and `merge` in turn. All return, or all raise one error."""

    def __init__(self, folder: Path, generation: int, snapshot: Snapshot, team: Team) -> None:
        self._folder, self._snapshot, self._team = folder, snapshot, team
        self._stem = f"gen{generation}-rank{team.rank}"
        self.leaves: dict[Content, Leaf] = {}
        self.written: list[Written] = []
        self._indexed: dict[str, Entry] = {}  # without pieces
        self._offers: list[Offer] = []  # on the leader
        self._reports: list[_Report] = []  # likewise

    def offer(self) -> None:
        team = self._team
        if len(set(team.on_all(self._hash))) > 1:  # they are no shards of the same tensors
            self._indexed = {}
        self._require_whole_tensors()
        shared = {c: leaf for c, leaf in self.leaves.items() if c.key not in self._indexed}
        for own in (False, True):  # buffers that differ must not make all the rest count as such
            mine = {content: leaf.home for content, leaf in shared.items() if leaf.own == own}
            self._offers += (Offer(*pair) for pair in team.collect_distinct(mine, repr))
        self._offers.sort(key=lambda offer: offer.ranks[0])

    def _hash(self) -> str:
        self.leaves = hash_leaves(self._snapshot.leaves)
        for content, leaf in self.leaves.items():
            if leaf.holders == self._team.size > 1:
                self._indexed[content.key] = Entry(dtype_name(content.dtype), content.whole, [])
        return digest(ascii(self._indexed).encode())

    def _require_whole_tensors(self) -> None:
        if not self._indexed:
            return
        sizes: Counter[str] = Counter()
        for content in self.leaves:
            sizes[content.key] += math.prod(content.shape)
        totals = self._team.start_sum([sizes[key] for key in self._indexed])()
        for (key, entry), total in zip(self._indexed.items(), totals, strict=True):
            if total != math.prod(entry.shape):
                raise not_covered(key)

    def write(self, history: History) -> None:
        team, tree = self._team, self._snapshot.tree
        # As text, since == would pass over a dict's order, and take 1 for 1.0 and 0.0 for -0.0.
        texts = {n: digest(json.dumps(tree[n]).encode()) for n in tree if team.size > 1}
        shared = (leaf for leaf in self.leaves.values() if leaf.key not in self._indexed)
        duties, leaders = team.on_leader(
            lambda: (choose_writers(self._offers, shared, team.size), texts)
        )
        state = {name: tree[name] for name, text in texts.items() if text != leaders.get(name)}
        duty = duties.get(team.rank, set())
        mine = {
            content: leaf
            for content, leaf in self.leaves.items()
            if content.key in self._indexed or (content.key, content.offset) in duty
        }
        reports = team.collect(attempt(lambda: _Report(state, *self._write(mine, history))))
        team.on_leader(lambda: self._reports.extend(unwrap(reports)))

    def _write(
        self, leaves: dict[Content, Leaf], history: History
    ) -> tuple[list[Written], dict[str, File]]:
        self._folder.mkdir(parents=True, exist_ok=True)  # this host may not see the leader's yet
        self.written = write_leaves(self._folder, self._stem, leaves, history)
        indexed, index = self._indexed, {}
        if indexed:
            pieces = [
                (c.key, w.piece(c)) for w in self.written for c in w.spans if c.key in indexed
            ]
            index = write_index(self._folder, self._stem, pieces)
        paths.sync_dir(self._folder)
        told = [
            replace(one, spans={c: span for c, span in one.spans.items() if c.key not in indexed})
            for one in self.written
        ]
        return told, index

    def merge(self, meta: Meta | None) -> Manifest:
        """On the leader."""
        reports = self._reports
        written = [one for report in reports for one in report.written]
        tensors, own = lay_out(self._offers, written)
        ranks = {
            rank: View(report.state, own.get(rank, {}))
            for rank, report in enumerate(reports)
            if report.state or rank in own
        }
        indexes = {name: file for report in reports for name, file in report.indexes.items()}
        files = {one.path.name: one.file for one in written} | indexes
        shards = (Shards(list(self._indexed), list(indexes)),) if indexes else ()
        tree, tensors = self._snapshot.tree, tensors | self._indexed
        return Manifest(self._folder, meta, tree, tensors, ranks, files, shards, bool(shards))
