"""The last stage of a save: the ranks agree on who writes what, and the leader commits."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from steadyrun import console, paths
from steadyrun._folder import refuse_address
from steadyrun._format import (
    AFTER,
    MANIFEST,
    SCORED,
    Manifest,
    Meta,
    is_foreign,
    read_manifest,
    write_manifest,
)
from steadyrun._tensors import (
    History,
    Leaf,
    Snapshot,
    take_snapshot,
    wait_for_gpus,
)
from steadyrun.checkpoint._contribution import Contribution
from steadyrun.dist import Team
from steadyrun.errors import CheckpointError, SaveError, StateError

# A save that replaces another uses the next generation, so that it overwrites no file.
_OUR_FILE = re.compile(
    r"gen(\d+)-rank\d+(?:-\d+\.safetensors|\.shards\.json)|\.manifest\.json\.\w+\.tmp"
)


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
    refuse_address(dir, "Save to a folder here, and upload that; or use a Run with a mirror.")
    snapshot = take_snapshot(state)
    team = Team.form() if snapshot.sharded else Team()
    commit(Path(dir).expanduser(), snapshot, None, team, History())
    team.disband()


def commit(
    folder: Path,
    snapshot: Snapshot,
    meta: Meta | None,
    team: Team,
    history: History,
    *,
    onto: bool = False,
    check: Callable[[list[Leaf]], None] | None = None,
) -> None:
    """Write one checkpoint, on every rank. All return, or all raise the same error.

    With `onto`, the snapshot becomes the AFTER layer of the checkpoint that is in `folder`.
    `check` sees all of this rank's leaves before anything is written, and may raise.
    """
    wait_for_gpus(leaf.tensor for leaf in snapshot.leaves)
    if check is not None:
        team.on_all(lambda: check(snapshot.leaves))
    if onto:
        history = History()  # a layer has no tensor in common with the saves around it
    base = None

    def prepare() -> int:
        nonlocal base
        base = read_manifest(folder, shards=False) if onto else None
        return _prepare(folder)

    try:
        generation = team.on_leader(prepare)
    except OSError as error:
        raise save_error(folder, error) from error
    mine = Contribution(folder, generation, snapshot, team)

    def publish() -> None:
        manifest = mine.merge(meta)
        _publish(manifest if base is None else base.beneath(manifest))
        if meta is not None:
            differing = {key for own in manifest.others.values() for key in own.tensors}
            for leaf in snapshot.leaves:
                if leaf.key in differing and leaf.is_replica:
                    name = str(leaf.places[0][0]).removeprefix(AFTER).removeprefix(SCORED)
                    _warn_once(folder.parent, name)

    try:
        mine.offer()
        mine.write(history)
        team.on_leader(publish)
    except (OSError, StateError) as error:
        if team.is_leader:
            _discard(folder, generation)
        if isinstance(error, StateError):
            raise
        raise save_error(folder, error) from error
    history.saves.append(mine.written)


@cache
def _warn_once(run: Path, name: str) -> None:
    console.warn(
        "%s differs between ranks, so each rank's is stored. If that is meant, track it with "
        "sr.per_rank. If not, is the model wrapped in DDP or FSDP?",
        name,
    )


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
    names = [path.name for path in folder.iterdir()]
    if MANIFEST in names:  # with a mirror, its files may all be in other ranks' folders
        with suppress(CheckpointError):
            names += read_manifest(folder, shards=False).files
    found = map(_OUR_FILE.fullmatch, names)
    return 1 + max((int(match[1]) for match in found if match and match[1]), default=-1)


def _publish(manifest: Manifest) -> None:
    write_manifest(manifest)
    with suppress(OSError):  # the save stands; what is left over is only waste
        for path in manifest.folder.iterdir():
            if _OUR_FILE.fullmatch(path.name) and path.name not in manifest.files:
                path.unlink()


def _discard(folder: Path, generation: int) -> None:
    """Take a failed save's files away, unless its manifest made it into place."""
    with suppress(OSError, CheckpointError):
        needed = read_manifest(folder, shards=False).files if (folder / MANIFEST).exists() else {}
        for path in folder.glob(f"gen{generation}-rank*"):
            if _OUR_FILE.fullmatch(path.name) and path.name not in needed:
                path.unlink()
        folder.rmdir()
