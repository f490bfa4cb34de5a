"""One rank's part in a save, and how the leader makes a manifest of all of them.

The leader's work must not grow with ranks times tensors. So it never hears of single shards, which
go into their writers' indexes; and of what ranks hold alike, it hears once.
"""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from steadyrun import paths
from steadyrun._format import Entry, File, Manifest, Meta, Shards, View, digest, write_index
from steadyrun._tensors import (
    Content,
    History,
    Leaf,
    Offer,
    Snapshot,
    Written,
    choose_writers,
    hash_leaves,
    lay_out,
    write_leaves,
)
from steadyrun.checkpoint._shards import ShardedTensors
from steadyrun.dist import Team, attempt, unwrap


class _Report(NamedTuple):
    written: list[Written]  # without the spans that are in the index
    indexes: dict[str, File]  # its own, if it has one


class Contribution:
    """All ranks call `offer`, `write` and `merge` in turn. All return, or all raise one error."""

    def __init__(self, folder: Path, generation: int, snapshot: Snapshot, team: Team) -> None:
        self._folder, self._snapshot, self._team = folder, snapshot, team
        self._stem = f"gen{generation}-rank{team.rank}"
        self.written: list[Written] = []
        self._whole: dict[Content, Leaf] = {}  # the tensors that are not split over ranks
        self._offers: list[Offer] = []  # on the leader
        self._reports: list[_Report] = []  # likewise
        self._others: dict[tuple[int, ...], View] = defaultdict(lambda: View({}, {}))  # likewise

    def offer(self) -> None:
        team, leaves = self._team, dict[Content, Leaf]()
        team.on_all(lambda: leaves.update(hash_leaves(self._snapshot.leaves)))
        self._whole = {content: leaf for content, leaf in leaves.items() if not leaf.holders}
        self._sharded = ShardedTensors({c: one for c, one in leaves.items() if one.holders}, team)
        if team.size == 1:
            self._offers = [Offer(list(self._whole), (0,))]
            return
        # Buffers that differ must not make all the rest count as such.
        groups: dict[object, list[Content]] = defaultdict(list)
        for content, leaf in self._whole.items():
            groups[leaf.places[0][0], leaf.own].append(content)
        marked = {digest(ascii(contents).encode()): contents for contents in groups.values()}
        self._offers = [Offer(*pair) for pair in team.collect_distinct(marked)]
        # As text, since == would pass over a dict's order, and take 1 for 1.0 and 0.0 for -0.0.
        objects = {digest(json.dumps(one).encode()): one for one in self._snapshot.tree.items()}
        for (name, node), ranks in team.collect_distinct(objects):
            if ranks[0]:
                self._others[ranks].state[name] = node

    def write(self, history: History) -> None:
        team, whole = self._team, self._whole
        duties = team.on_leader(lambda: choose_writers(self._offers, whole.values(), team.size))
        duty = duties.get(team.rank, set())
        mine = {c: leaf for c, leaf in whole.items() if (c.key, c.offset) in duty}
        reports = team.collect(attempt(lambda: self._write(mine, history)))
        team.on_leader(lambda: self._reports.extend(unwrap(reports)))

    def _write(self, whole: dict[Content, Leaf], history: History) -> _Report:
        self._folder.mkdir(parents=True, exist_ok=True)  # this host may not see the leader's yet
        shards, index = self._sharded.to_write(), {}
        self.written = write_leaves(
            self._folder, self._stem, shards | whole, history, self._snapshot.is_beside_training
        )
        if self._sharded.exist:
            pieces = [(c.key, w.piece(c)) for w in self.written for c in w.spans if c in shards]
            index = write_index(self._folder, self._stem, pieces)
        paths.sync_dir(self._folder)
        told = [
            replace(one, spans={c: span for c, span in one.spans.items() if c not in shards})
            for one in self.written
        ]
        return _Report(told, index)

    def merge(self, meta: Meta | None) -> Manifest:
        """On the leader. A key stands for the tensor of the lowest rank that has it."""
        written = [one for report in self._reports for one in report.written]
        held = [*lay_out(self._offers, written), *self._sharded.entries]
        tensors: dict[str, Entry] = {}
        for entries, ranks in sorted(held, key=lambda pair: pair[1][0]):
            for key, entry in entries.items():
                usual = tensors.setdefault(key, entry)
                if usual is not entry and (entry.indexed or usual != entry):
                    self._others[ranks].tensors[key] = entry
        indexes = {name: file for report in self._reports for name, file in report.indexes.items()}
        files = {one.path.name: one.file for one in written} | indexes
        shards = (Shards(list(indexes), sorted(set(self._sharded.twins))),) if indexes else ()
        tree, others = self._snapshot.tree, dict(self._others)
        return Manifest(self._folder, meta, tree, tensors, others, files, shards, bool(shards))
