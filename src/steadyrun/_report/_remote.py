"""Runs at an address, read from copies of their small files. A command sees only a folder."""

from __future__ import annotations

import atexit
import os
import posixpath
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from steadyrun._folder import LOCK
from steadyrun._format import CHECKPOINTS, CONFIG, MANIFEST, METRICS, RECORD

_addresses: dict[Path, str] = {}  # what each copy stands for
_histories: dict[Path, Callable[[], None]] = {}  # those that have not been fetched yet


def readable(place: str, *, history: bool = False, one_run: bool = False) -> Path:
    """The folder that `place` names, or one that stands for the runs at that address.

    Without `history`, the metrics come only if they are read. `one_run` adds its manifests.
    """
    if ":" not in place:  # so that a folder costs no import
        return Path(place)
    from steadyrun._store import is_remote, open_store, unwatched

    if not is_remote(place):
        return Path(place)
    store = open_store(place)
    # A bucket's key may hold "..", which would leave the folder.
    files = {name: stat for name, stat in store.files().items() if ".." not in name.split("/")}
    homes = [posixpath.dirname(name) for name in files if posixpath.basename(name) == RECORD]
    homes = [home for home in homes if not any(part[:1] == "." for part in home.split("/"))]
    if one_run and "" not in homes:
        repair = f" Name a run, such as {store.address.rstrip('/')}/{min(homes)}." if homes else ""
        raise FileNotFoundError(f"{store.address} is not a run: it has no {RECORD}.{repair}")
    if not files:
        raise FileNotFoundError(f"There is nothing at {store.address}.")
    scratch = tempfile.mkdtemp(prefix="steadyrun-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    names = [name for name in store.address.replace(":", "/").split("/") if name.strip(".~")]
    root = Path(scratch, *names[-2:])
    root.mkdir(parents=True)
    _addresses[root] = store.address.rstrip("/")

    def fetch(*bases: str) -> None:
        wanted = (
            posixpath.join(home, base) for home in ([""] if one_run else homes) for base in bases
        )
        store.get([name for name in wanted if name in files], root, unwatched)

    manifests = (n for n in files if n.startswith(f"{CHECKPOINTS}/step-") and n.endswith(MANIFEST))
    fetch(RECORD, CONFIG, *[METRICS] * history, *(manifests if one_run else ()))
    if not history:
        _histories[root] = lambda: fetch(METRICS)
    for name in (posixpath.join(home, LOCK) for home in homes):
        if name in files and (root / name).parent.is_dir():  # the heartbeat is all in its time
            (root / name).touch()
            os.utime(root / name, (files[name].modified, files[name].modified))
    return root


def history_of(run_dir: Path) -> Path:
    for root in [root for root in _histories if run_dir.is_relative_to(root)]:
        _histories.pop(root)()
    return run_dir / METRICS


def placed(text: object) -> str:
    """A path or a message, with each copy called by its address."""
    text = str(text)
    for root, address in _addresses.items():
        text = text.replace(str(root), address)
    return text
