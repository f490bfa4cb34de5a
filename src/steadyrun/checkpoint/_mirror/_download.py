"""Checkpoints come down from the mirror: each rank fetches and verifies a share of the files."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rich import filesize

from steadyrun import console, paths
from steadyrun._folder import held_in_turn
from steadyrun._format import Manifest, Span, folder_for
from steadyrun._store import Advance, Store, unwatched
from steadyrun._threads import in_threads
from steadyrun.checkpoint._mirror._files import Item, items_of, name_of
from steadyrun.dist import Team
from steadyrun.errors import DamagedCheckpointError, FolderError

_SECONDS_A_LINE = 5


class Downloader:
    def __init__(self, store: Store, run_dir: Path, team: Team) -> None:
        self._store, self._run_dir, self._team = store, run_dir, team
        self._verified: dict[Item, tuple[int, int]] = {}  # so that no file is read twice for it

    def complete(self, root: Manifest, *, is_mirrored: bool) -> None:
        """On every rank: verify the checkpoint, and fetch what is missing or damaged here."""
        team = self._team
        mine = [item for item in items_of(root).values() if item.writer % team.size == team.rank]
        lacking: list[Item] = []

        def look() -> int:
            faults = zip(mine, in_threads(self._fault, mine), strict=True)
            for item, fault in ((item, fault) for item, fault in faults if fault):
                if not is_mirrored:
                    raise fault
                lacking.append(item)
            return sum(item.file.size for item in lacking)

        sizes = team.on_all(look)
        if sum(sizes):
            what, start = folder_for(Path(), root.run.step).name, time.monotonic()
            size = filesize.decimal(sum(sizes))
            console.info("Downloading %s (%s) from %s", what, size, self._store.address)
            team.on_all(lambda: self._fetch(lacking, _Progress(sizes[team.rank])))
            console.info("Downloaded and verified %s in %.1f s.", what, time.monotonic() - start)

    def on_demand(self, root: Manifest) -> Manifest:
        """For ranks with folders of their own, of which each needs only the files that it reads."""
        items = items_of(root)

        def fetch(item: Item) -> None:
            folder = paths.ensure_dir(folder_for(self._run_dir, item.step))
            with open(turn := folder / f".{item.name}.lock", "ab") as f, held_in_turn(f.fileno()):
                if self._fault(item):  # or another rank on this machine has fetched it
                    self._download(item, unwatched)
            with suppress(OSError):  # whoever comes later finds the file, and needs no turn
                turn.unlink()

        def supply(needs: Mapping[str, Sequence[Span]]) -> None:
            wanted = [items[name] for name in needs if not self._is_verified(items[name])]
            in_threads(fetch, list({items[item.listed_in[0]] for item in wanted if item.listed_in}))
            in_threads(fetch, wanted)

        return replace(root, supply=supply)

    def _fetch(self, items: list[Item], progress: _Progress) -> None:
        """Without waiting for the disk: what a power cut takes is downloaded again."""
        for has_index in (False, True):  # the indexes say how to verify the rest
            batch = [item for item in items if (item.listed_in is not None) == has_index]
            in_threads(lambda item: self._download(item, progress.advance), batch)

    def _download(self, item: Item, advance: Advance) -> None:
        try:
            item.download(self._store, self._run_dir, advance)
        except OSError as error:
            raise FolderError(
                f"Cannot copy {name_of(item.step, item.name)} from {self._store.address} to "
                f"{self._run_dir}: {error.strerror or error}. Put that right, and run the same "
                "command again; what has arrived is kept."
            ) from error
        self._verified[item] = self._stamp(item)

    def _fault(self, item: Item) -> DamagedCheckpointError | None:
        if not self._is_verified(item):
            try:
                item.verify(self._run_dir)
            except DamagedCheckpointError as error:
                return error
            self._verified[item] = self._stamp(item)
        return None

    def _is_verified(self, item: Item) -> bool:
        return item in self._verified and self._verified[item] == self._stamp(item)

    def _stamp(self, item: Item) -> tuple[int, int]:
        with suppress(OSError):
            status = (self._run_dir / name_of(item.step, item.name)).stat()
            return status.st_ino, status.st_mtime_ns
        return 0, 0

    def forget(self) -> None:
        """Files can rot while a run trains."""
        self._verified.clear()


class _Progress:
    """Of the leader's share, which stands for all."""

    def __init__(self, total: int) -> None:
        self._total, self._done = total, 0
        self._start = self._said = time.monotonic()
        self._lock = threading.Lock()

    def advance(self, count: int) -> None:
        with self._lock:
            self._done += count
            if (now := time.monotonic()) >= self._said + _SECONDS_A_LINE:
                self._said, rate = now, filesize.decimal(int(self._done / (now - self._start)))
                console.info("  %d%%, at %s/s", min(100 * self._done // self._total, 100), rate)
