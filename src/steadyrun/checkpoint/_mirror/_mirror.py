"""A live run's mirror, as `Checkpoints` sees it. All ranks make each call, unless it says not."""

from __future__ import annotations

import math
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

from steadyrun import console, paths
from steadyrun._folder import Folder
from steadyrun._format import (
    MANIFEST,
    METRICS,
    Manifest,
    Meta,
    Record,
    folder_for,
    has_manifest,
)
from steadyrun._store import FolderStore, Store, open_store
from steadyrun.checkpoint._choice import read_step
from steadyrun.checkpoint._mirror._arrival import Arrival
from steadyrun.checkpoint._mirror._background import Background
from steadyrun.checkpoint._mirror._copy import Copy, abandoned_after
from steadyrun.checkpoint._mirror._crew import Crew
from steadyrun.checkpoint._mirror._download import Downloader
from steadyrun.checkpoint._mirror._files import Listed, begins_with, name_of
from steadyrun.checkpoint._mirror._folders import Folders
from steadyrun.checkpoint._mirror._upload import Uploader
from steadyrun.dist import Team, attempt, unwrap
from steadyrun.errors import (
    CommandError,
    DamagedCheckpointError,
    FolderError,
    LockedError,
    SteadyrunError,
)

Accept = Callable[[Meta, Record | None], object]


class Mirror:
    def __init__(self, address: str, run_dir: Path, team: Team) -> None:
        self.address, self._run_dir, self._team = address, run_dir, team
        self._token = team.on_leader(lambda: uuid.uuid4().hex)
        team.on_all(self._open_store)
        self._downloader = Downloader(self._store, run_dir, team)
        self._crew = Crew(self._store, self._token, run_dir, team)
        self.lock = threading.RLock()  # held by whoever takes checkpoints out of the folder
        self._scratch = tempfile.TemporaryDirectory(prefix="steadyrun-", ignore_cleanup_errors=True)
        self._uploader: Uploader | None = None  # on the leader, as are the next two
        self._folder: Folder | None = None
        self._background: Background | None = None  # once it is the mirror's writer

    def _open_store(self) -> None:
        self._store: Store = open_store(self.address)
        if isinstance(self._store, FolderStore):
            one, other = self._store.root.resolve(), self._run_dir.resolve()
            if one.is_relative_to(other) or other.is_relative_to(one):
                raise ValueError(
                    f"The mirror {self.address} and {self._run_dir} are one folder, or one holds "
                    "the other. Give the mirror a folder of its own, on another disk."
                )

    # Before the run opens its folder.

    def arrive(self, accept: Accept) -> None:
        """Bring the folder up to the mirror, if that is newer. `accept` may refuse its run."""
        team = self._team
        with ExitStack() as locked:
            candidates = team.on_leader(lambda: self._compare(accept, locked))
            self._require_one_mirror()
            self._folders = Folders(self._run_dir, team, self._token)
            self._folders.refuse_another_run(team.on_leader(lambda: self._arrival.run_id))
            if candidates is not None:
                steps = next(([step] for step in candidates if self._download(step)), [])
                others = team.on_leader(lambda: self._arrival.companions(*steps)) if steps else []
                steps += filter(self._download, others)
                team.on_leader(lambda: self._arrival.install(steps))

    def _compare(self, accept: Accept, locked: ExitStack) -> list[int] | None:
        """The steps to try, if the mirror is the newer."""
        self._copy = self._look()
        folder = locked.enter_context(closing(Folder(self._run_dir, 0)))
        self._arrival = arrival = Arrival(self._copy, folder)
        if not arrival.mirror_wins:
            arrival.keep_the_folder()
            return None
        if candidates := arrival.candidates():
            meta = self._copy.held[candidates[0]].meta
            accept(meta, self._copy.record)  # before a long download
        arrival.make_room()
        return candidates

    def _require_one_mirror(self) -> None:
        """A folder on each machine's own disk would get only a part of every checkpoint."""
        keepers = [0]
        if isinstance(self._store, FolderStore):
            with suppress(FolderError):  # it takes no writes, which matters only to a writer
                keepers = Folders(self._store.root, self._team, self._token).keepers
        if len(keepers) > 1:
            raise FolderError(
                f"The mirror {self.address} is not the same folder for rank 0 and rank "
                f"{keepers[1]}. Mount it on every machine, or use HOST:PATH or a bucket."
            )

    def _download(self, step: int) -> bool:
        root = self._team.on_leader(lambda: read_step(self._copy.local, step, shards=False))
        try:
            self._downloader.complete(root, is_mirrored=True)
        except DamagedCheckpointError as error:
            cause = str(error)
            self._team.on_leader(lambda: self._arrival.reject(step, cause))
            return False
        return True

    def _look(self) -> Copy:
        try:
            return Copy(self._store, Path(self._scratch.name))
        except (OSError, FolderError, CommandError) as error:
            cause = f"{error.strerror}." if isinstance(error, OSError) and error.strerror else error
            raise FolderError(
                f"The mirror {self._store.address} cannot be read, and the run does not start "
                f"without it, since it may hold newer work. {cause}"
            ) from error

    @property
    def has_separate_folders(self) -> bool:
        return len(self._folders.keepers) > 1

    def attach(self, folder: Folder | None, prune: Callable[[], None]) -> None:
        """The run has opened its folder, which `prune` prunes."""
        self._folder, self._prune = folder, prune
        if folder is not None:
            keepers = self._folders.keepers
            self._uploader = Uploader(self._copy, self._crew, self._run_dir, keepers, self.lock)
        self._folders.mark(folder.record if folder else None, self._store.address)

    # Opening checkpoints.

    def steps_only_there(self, record: Record, *, before: int) -> list[int]:
        """On the leader: checkpoints of this run's past that `open` would download."""
        uploader = self._uploader if self._background else None
        held = uploader.lasting() if uploader else self._copy.held
        floor = min(abandoned_after(record, self._copy.record), before - 1)
        return [
            step
            for step, one in held.items()
            if step <= floor and not has_manifest(folder_for(self._run_dir, step))
            if begins_with(self._run_dir / METRICS, one.meta.metrics)
        ]

    def open(self, step: int) -> Manifest:
        """The checkpoint, verified. What is missing or damaged here comes from the mirror."""
        team, folder = self._team, folder_for(self._run_dir, step)
        root, document, is_mirrored = team.on_leader(lambda: self._find(step))
        root = replace(root, folder=folder)
        try:
            self._downloader.complete(root, is_mirrored=is_mirrored)
        except DamagedCheckpointError:
            if is_mirrored and team.is_leader:
                self._copy.held.pop(step, None)
            raise
        if document is not None:
            team.on_leader(lambda: paths.atomic_write(folder / MANIFEST, document))
        if self.has_separate_folders:
            root = self._downloader.on_demand(root)
        found: list[Manifest] = []
        team.on_all(lambda: found.append(root.with_shards(team.rank, team.size)))
        return found[0]

    def _find(self, step: int) -> tuple[Manifest, bytes | None, bool]:
        """Its manifest; that file, if it is not here yet; and whether the mirror has the rest."""
        try:
            own = Listed.read(self._run_dir, step)
        except DamagedCheckpointError:
            if not self._is_of_this_branch(step):
                raise
            document = (self._copy.local / name_of(step, MANIFEST)).read_bytes()
            return read_step(self._copy.local, step, shards=False), document, True

        def is_mirrored() -> bool:
            return (held := self._copy.held.get(step)) is not None and held.files == own.files

        if self.has_separate_folders and not is_mirrored():
            self._wait()  # the ranks have no other way to each other's files
            if not is_mirrored():
                raise DamagedCheckpointError(
                    f"Checkpoint {folder_for(self._run_dir, step)} did not reach the mirror, and "
                    "some of its files are in no rank's folder."
                )
        return read_step(self._run_dir, step, shards=False), None, is_mirrored()

    def _is_of_this_branch(self, step: int) -> bool:
        floor = abandoned_after(self._folder.record if self._folder else None, self._copy.record)
        return step in self._copy.held and step <= floor

    # Saving.

    def begin(self, meta: Meta | None) -> None:
        """On the leader. The run goes on from `meta`, so become the mirror's writer."""
        if self._uploader is not None:
            with self.lock:
                later = (step for step in list(self._copy.held) if meta is None or step > meta.step)
                self._uploader.outrun |= set(later)
            self._writer().wake()

    def _writer(self) -> Background:
        if self._background is None:
            assert self._uploader is not None and self._folder is not None
            try:
                self._background = Background(
                    self._uploader, self._copy, self._crew, self._folder, self._prune
                )
            except OSError as error:
                raise FolderError(
                    f"Cannot write to the mirror {self._store.address}: {error.strerror}."
                ) from error
        return self._background

    def before_a_save(self, step: int, team: Team) -> None:
        self._downloader.forget()
        if self._uploader is not None:
            self._uploader.damage.pop(step, None)
        self._folders.follow_the_leader(team, step)

    def changed(self) -> None:
        """On any rank. Something in the leader's folder is new."""
        if self._background is not None:
            self._background.wake()

    @property
    def in_transit(self) -> Collection[int]:
        return () if self._uploader is None else self._uploader.in_transit

    @property
    def lost(self) -> LockedError | None:
        """On the leader, once another process writes to the mirror."""
        return self._background.lost if self._background else None

    # Waiting.

    def wait_for(self, step: int) -> None:
        """On any one rank: until the mirror has this checkpoint, or cannot be written."""
        if self._team.is_leader:
            return self._wait()
        self._watch(step, math.inf)

    def _watch(self, step: int, deadline: float) -> None:
        while (state := self._crew.peek("state")) and not state["error"]:
            if state["checkpoint"] == step or time.monotonic() > deadline:
                break
            time.sleep(0.05)

    def _wait(self) -> None:
        self._writer().wake()
        while not self._writer().has_caught_up(1.0):
            pass

    def finish(self, *, has_news: bool) -> None:
        """Wait for the last upload, and raise on every rank if it fails."""
        team, start, has_said = self._team, time.monotonic(), False

        def is_done() -> bool:
            nonlocal has_said
            if self._background is None:
                return True
            if not has_said and time.monotonic() > start + 2:
                has_said = True
                console.info("Waiting for the last upload to %s.", self._store.address)
            if not self._background.has_caught_up(1.0):
                return False
            if self._uploader and (damage := self._uploader.damage_to_newest()):
                raise self._background.failure(damage)
            return True

        if team.connected:
            team.on_leader(lambda: self._end(has_news))
            while not team.on_leader(is_done):  # each second, so that a dead rank ends the wait
                pass
            self._crew.close()
            self._folders.follow_the_leader(team)
            return

        def upload() -> bool:
            self._end(has_news)
            while not is_done():
                pass
            return True

        with closing(self._crew):
            unwrap([self._crew.share(lambda: attempt(upload))])

    def _end(self, has_news: bool) -> None:
        """A script that has not trained leaves the mirror to whoever does."""
        uploader = self._uploader
        if uploader is not None and (self._background or has_news or uploader.is_behind()):
            if self._background is None and self._copy.was_live:
                raise LockedError(
                    f"The mirror {self._copy.address} is in use by a run that is still training, "
                    f"so what this script has added stays in {self._run_dir}."
                )
            uploader.has_ended = True
            self._writer().wake()

    def last_words(self, newest: Meta | None, seconds: float) -> None:
        """On a rank that ends alone: upload what there is, within `seconds`."""
        deadline = time.monotonic() + seconds
        if self._background is not None:
            self._end(has_news=True)
            while not self._background.has_caught_up(0.1):
                if time.monotonic() > deadline:
                    raise self._background.failure("The other ranks did not send their files")
        elif newest is not None and not self._team.is_leader:
            with suppress(SteadyrunError):
                self._watch(newest.step, deadline)

    def first_error(self, own: dict[str, object]) -> dict[str, object]:
        """On a rank that has failed. The others may not see its folder, and fail because it has."""
        with suppress(SteadyrunError):
            return self._crew.first("error", own)
        return own

    def close(self) -> None:
        if self._background is not None:
            with self.lock:
                self._background.close()
        self._crew.close()
        self._scratch.cleanup()
