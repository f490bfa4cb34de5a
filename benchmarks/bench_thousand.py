"""A save of 2,200 tensors on 1,024 ranks, through the real code. Each rank is a thread."""

import gc
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import Result, scratch
from steadyrun._format import MANIFEST, read_manifest
from steadyrun._tensors import History, Leaf, Snapshot, take_snapshot
from steadyrun.checkpoint._writer import commit
from steadyrun.dist import Team, attempt, unwrap

RANKS, PARAMETERS = 1024, 550  # each with two moments and a step count


class Board:
    def __init__(self, ranks: int) -> None:
        self.messages = [b""] * ranks
        self.barrier = threading.Barrier(ranks)
        self.shared: Any = None


class Threads(Team):
    """The leader unpickles all that it would. The others share that, to keep the whole short."""

    def __init__(self, board: Board, rank: int) -> None:
        super().__init__()
        self._board, self.rank, self.size = board, rank, len(board.messages)
        self.is_leader = rank == 0

    def _meet(self, value: object, digest: Callable[[list[Any]], Any] = list) -> Any:
        board = self._board
        board.messages[self.rank] = pickle.dumps(value)
        board.barrier.wait()
        if self.is_leader:
            board.shared = digest(list(map(pickle.loads, board.messages)))
        board.barrier.wait()
        return board.shared

    def exchange(self, value: Any) -> list[Any]:
        return self._meet(value)

    def collect(self, value: Any) -> list[Any]:
        return self._meet(value)[: self.size * self.is_leader]

    def on_leader(self, work: Callable[[], Any]) -> Any:
        return unwrap(self._meet(attempt(work) if self.is_leader else None)[:1])[0]

    def on_all(self, work: Callable[[], Any]) -> list[Any]:
        return unwrap(self._meet(attempt(work)))

    def start_sum(self, values: Sequence[float]) -> Callable[[], list[float]]:
        totals = self._meet(torch.tensor(values).numpy(), lambda terms: sum(terms).tolist())
        return lambda: totals


def save(folder: Path, ranks: int, replicas: int) -> float:
    """The seconds that rank 0 computes. It does not wait for a network or a shared disk."""
    row, names = torch.zeros(1, 4), [f"layers.{i}.attention.weight" for i in range(PARAMETERS)]
    moments = [
        {"exp_avg": row.clone(), "exp_avg_sq": row.clone(), "step": torch.ones(())} for _ in names
    ]
    like = take_snapshot({"model": {name: row.clone() for name in names}, "opt": moments})
    board, parts = Board(ranks), ranks // replicas
    copies = [frozenset(range(first, first + parts)) for first in range(0, ranks, parts)]

    def on_rank(rank: int) -> float:
        whole, offset, holders = [parts, 4], [rank % parts, 0], copies[rank // parts]
        leaves = [
            Leaf(leaf.key, leaf.places, row, whole, offset, False, False, holders=holders)
            if leaf.shape
            else leaf
            for leaf in like.leaves
        ]
        start = time.thread_time()
        commit(folder, Snapshot(like.tree, leaves, True), None, Threads(board, rank), History())
        return time.thread_time() - start

    gc.disable()  # or rank 0 would pay for looking through the objects of all
    try:
        with ThreadPoolExecutor(ranks) as pool:
            leaders, *_ = pool.map(on_rank, range(ranks))
    finally:
        gc.enable()
    return leaders


def measure(ranks: int = RANKS) -> Iterator[Result]:
    for kind, replicas in (("FSDP2", 1), ("HSDP", max(ranks // 128, 2))):
        with scratch() as root:
            seconds = save(root, ranks, replicas)
            manifest = read_manifest(root, shards=False)
            (shards,) = manifest.shards
            indexes = (shards.indexes[rank] for rank in shards.needed_by(ranks - 1, ranks))
            size = sum((root / name).stat().st_size for name in (MANIFEST, *indexes)) / 1e6
        work, read = f"Rank 0's commit on {ranks:,} ranks", "Metadata that a resuming rank reads"
        yield Result(f"{work}, {kind}", [seconds], "the limit", [1], 1)
        yield Result(f"{read}, {kind}", [size], "the limit", [5], 1, "MB")
