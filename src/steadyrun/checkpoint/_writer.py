"""The last stage of a save: the ranks agree on who writes what, and the leader commits."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from steadyrun import paths
from steadyrun._format import (
    MANIFEST,
    Entry,
    Json,
    Manifest,
    Meta,
    View,
    digest,
    is_foreign,
    read_manifest,
    write_manifest,
)
from steadyrun._tensors import (
    Content,
    History,
    Leaf,
    Snapshot,
    Written,
    dtype_name,
    hash_leaves,
    keep_own_share,
    take_snapshot,
    wait_for_gpus,
    write_leaves,
)
from steadyrun.dist import Team, attempt, unwrap
from steadyrun.errors import CheckpointError, SaveError, StateError

# A save that replaces another uses the next generation, so that it overwrites no file.
_OUR_FILE = re.compile(r"gen(\d+)-rank\d+-\d+\.safetensors|\.manifest\.json\.\w+\.tmp")


class _Report(NamedTuple):
    """What a rank has made durable."""

    tree: Json
    shapes: dict[Content, list[int]]  # whole shapes, of the leaves that it alone was to write
    written: list[Written]


def save(dir: str | os.PathLike[str], state: Mapping[Any, Any]) -> None:
    """Write a nested dict of tensors and plain values as a checkpoint; return once it is durable.

    A checkpoint that is there already is replaced only then. A state with sharded tensors is saved
    by all ranks together; any other is saved by the process that calls.

    >>> import torch, steadyrun as sr
    >>> sr.checkpoint.save("ckpt", {"weight": torch.ones(2), "betas": (0.9, 0.99)})
    >>> sr.checkpoint.load("ckpt")
    {'weight': tensor([1., 1.]), 'betas': (0.9, 0.99)}
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict, not a {type(state).__name__}: use {{'name': x}}.")
    snapshot = take_snapshot(state)
    team = Team.form() if snapshot.sharded else Team()
    keep_own_share(snapshot, team)
    commit(Path(dir).expanduser(), snapshot, None, team, History())
    team.disband()


def commit(
    folder: Path, snapshot: Snapshot, meta: Meta | None, team: Team, history: History
) -> None:
    """Write one checkpoint, on every rank. All return, or all raise the same error."""
    wait_for_gpus(leaf.tensor for leaf in snapshot.leaves)
    try:
        generation = team.on_leader(lambda: _prepare(folder))
    except OSError as error:
        raise save_error(folder, error) from error
    leaves: dict[Content, Leaf] = {}
    written: list[Written] = []

    def offer() -> list[Content]:
        leaves.update(hash_leaves(snapshot.leaves))
        return [content for content, leaf in leaves.items() if leaf.kind == "own"]

    def write() -> _Report:
        mine = {c: leaf for c, leaf in leaves.items() if writers.get(c, team.rank) == team.rank}
        folder.mkdir(parents=True, exist_ok=True)  # this host may not see the leader's yet
        written.extend(write_leaves(folder, f"gen{generation}-rank{team.rank}", mine, history))
        paths.sync_dir(folder)
        shapes = {content: leaf.shape for content, leaf in mine.items() if content not in writers}
        return _Report(snapshot.tree, shapes, written)

    try:
        offers = team.on_all(offer)
        writers = _choose_writers(offers)
        reports = team.collect(attempt(write))
        team.on_leader(lambda: _publish(_merge(folder, meta, offers, unwrap(reports))))
    except (OSError, StateError) as error:
        if team.is_leader:
            _discard(folder, generation)
        if isinstance(error, StateError):
            raise
        raise save_error(folder, error) from error
    history.saves.append(written)


def save_error(folder: Path, error: OSError) -> SaveError:
    failure = SaveError(f"Could not save {folder}: {error.strerror or error}.")
    failure.errno = error.errno
    return failure


def _prepare(folder: Path) -> int:
    missing = [level for level in (folder, *folder.parents) if not level.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    # The folder's own entry is synced even if it is there: whoever made it may have been killed.
    for level in {folder, *missing}:
        paths.sync_dir(level.parent)
    if is_foreign(folder):
        raise CheckpointError(
            f"{folder} holds a {MANIFEST} that steadyrun did not write. Save to another folder."
        )
    found = (_OUR_FILE.fullmatch(path.name) for path in folder.iterdir())
    return 1 + max((int(match[1]) for match in found if match and match[1]), default=-1)


def _choose_writers(offers: list[list[Content]]) -> dict[Content, int]:
    """One rank for each distinct copy of the leaves that all of them hold."""
    holders: dict[Content, list[int]] = {}
    for rank, offer in enumerate(offers):
        for content in offer:
            holders.setdefault(content, []).append(rank)
    # By the key's hash: the choice must not move between saves, or frozen files would change.
    return {
        content: ranks[int(digest(content.key.encode()), 16) % len(ranks)]
        for content, ranks in holders.items()
    }


def _merge(
    folder: Path, meta: Meta | None, offers: list[list[Content]], reports: list[_Report]
) -> Manifest:
    files = [written for report in reports for written in report.written]
    pieces = {content: written.piece(content) for written in files for content in written.spans}

    def whole(content: Content) -> Entry:
        return Entry(dtype_name(content.dtype), content.shape, [pieces[content]])

    tensors = {content.key: whole(content) for content in offers[0]}
    for report in reports:
        for content, shape in report.shapes.items():
            entry = tensors.setdefault(content.key, Entry(dtype_name(content.dtype), shape, []))
            entry.pieces.append(pieces[content])
    for key, entry in tensors.items():
        if not entry.is_covered:
            raise StateError(f"The shards of {key} that the ranks hold do not add up to it.")

    state, leaders, ranks = reports[0].tree, set(offers[0]), {}
    for rank in range(1, len(reports)):
        trees = {name: tree for name, tree in reports[rank].tree.items() if tree != state.get(name)}
        own = {c.key: whole(c) for c in offers[rank] if c not in leaders}
        if trees or own:
            ranks[rank] = View(trees, own)
    return Manifest(folder, meta, state, tensors, ranks, {w.path.name: w.file for w in files})


def _publish(manifest: Manifest) -> None:
    write_manifest(manifest)
    with suppress(OSError):  # the save stands; what is left over is only waste
        for path in manifest.folder.iterdir():
            if _OUR_FILE.fullmatch(path.name) and path.name not in manifest.files:
                path.unlink()


def _discard(folder: Path, generation: int) -> None:
    """Take a failed save's files away, unless its manifest made it into place."""
    with suppress(OSError, CheckpointError):
        needed = read_manifest(folder).files if (folder / MANIFEST).exists() else {}
        for path in folder.glob(f"gen{generation}-rank*.safetensors"):
            if path.name not in needed:
                path.unlink()
        folder.rmdir()
