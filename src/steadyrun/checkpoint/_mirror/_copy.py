"""What a mirror holds, and how its one writer changes that."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from steadyrun import paths
from steadyrun._folder import LOCK, is_live
from steadyrun._format import (
    MANIFEST,
    METRICS,
    RECORD,
    DamagedRecordError,
    Record,
    Upload,
    read_record,
)
from steadyrun._store import Conflict, Store, unwatched
from steadyrun.checkpoint._mirror._files import Listed, begins_with, name_of, step_of
from steadyrun.errors import DamagedCheckpointError, FolderError, LockedError, SteadyrunError

# Every checkpoint needs the history, so it is there twice. After a rollback this one changes first.
SPARE_METRICS = f".spare-{METRICS}"


def upload_of(record: Record | None) -> Upload | None:
    return record["attempts"][-1].get("upload") if record and record["attempts"] else None


def committed_steps(record: Record | None, names: list[str]) -> list[int]:
    """Newest first. A copy that `push` has made does not list them, so there all count."""
    if upload := upload_of(record):
        return sorted(upload["checkpoints"], reverse=True)
    steps = {step_of(name) for name in names if name.endswith(f"/{MANIFEST}")}
    steps.add(record["checkpoint"] if record else None)
    return sorted((step for step in steps if step is not None), reverse=True)


def abandoned_after(newer: Record | None, older: Record | None) -> float:
    """The step after which the checkpoints of `older` are those that `newer` has rolled back."""
    known = len(older.get("rollbacks", [])) if older else 0
    news = newer.get("rollbacks", [])[known:] if newer and older else []
    return min((rollback["to_step"] for rollback in news), default=float("inf"))


class Copy:
    """One look at the mirror, which its writer then keeps up to date."""

    def __init__(self, store: Store, scratch: Path) -> None:
        self.store, self.address = store, store.address.rstrip("/")
        self.local = scratch  # has the small files, laid out as they are there
        self.version = store.version(RECORD)  # first, so that a later change cannot go unseen
        store.get([RECORD] * (self.version is not None), scratch, unwatched)
        files = store.files()
        self.names = list(files)
        self.record: Record | None = None
        try:
            with suppress(FileNotFoundError, DamagedRecordError):
                self.record = read_record(scratch)
        except FolderError as error:
            raise FolderError(self.placed(error)) from None
        beat = files[LOCK].modified if LOCK in files else 0
        self.was_live = self.record is not None and is_live(self.record, lambda: store.now() - beat)
        self.held: dict[int, Listed] = {}
        self.damage: dict[int, str] = {}
        steps = committed_steps(self.record, self.names)
        store.get([name_of(step, MANIFEST) for step in steps], scratch, unwatched)
        for step in steps:
            try:
                self.held[step] = Listed.read(scratch, step)
            except DamagedCheckpointError as error:
                self.damage[step] = self.placed(error)

    def placed(self, error: SteadyrunError) -> str:
        return str(error).replace(str(self.local), self.address)

    def history(self) -> Path:
        """Download the history of the newest checkpoint."""
        usual, spare = self.local / METRICS, self.local / SPARE_METRICS
        self.store.get([METRICS] * (METRICS in self.names), self.local, unwatched)
        mark = self.held[max(self.held)].meta.metrics if self.held else None
        if mark is not None and SPARE_METRICS in self.names and not begins_with(usual, mark):
            self.store.get([SPARE_METRICS], self.local, unwatched)
            if begins_with(spare, mark):
                spare.replace(usual)
        return usual

    def has_moved_on(self) -> bool:
        return self.store.version(RECORD) != self.version


class Pen:
    """Conditional writes. Whoever the mirror's run.json does not name replaces nothing."""

    def __init__(self, store: Store, token: str) -> None:
        self._store, self._token = store, token
        self.versions: dict[str, str | None] = {}  # of the files that are written again and again
        self.inherits: bytes | None = None  # another's run.json, until this writer has replaced it

    def write(self, name: str, source: Path, *, exists: bool = False) -> None:
        if exists and name not in self.versions:
            self._look_at(name)
        for _ in range(4):
            # A conflict may also be with this very write, if its answer was lost on the way.
            with suppress(Conflict):
                version = self._store.write(name, source, self.versions.get(name))
                if "/" in name:
                    self.versions.pop(name, None)
                else:
                    self.versions[name] = version
                return
            self._look_at(name)
        raise FolderError(f"{name} in {self._store.address} keeps changing under its writer.")

    def write_record(self, record: Record, scratch: Path) -> None:
        (path := scratch / RECORD).write_text(f"{paths.strict_json(record, indent=2)}\n", "utf-8")
        self.write(RECORD, path)
        self.inherits = None

    def confirm(self) -> None:
        """Raise LockedError if the mirror is another's by now."""
        if self._store.version(RECORD) != self.versions.get(RECORD):
            self._read_writer()

    def _look_at(self, name: str) -> None:
        version = self._store.version(name)  # first: then no later writer's file can be replaced
        self._read_writer()
        self.versions[name] = version

    def _read_writer(self) -> None:
        with TemporaryDirectory() as scratch:
            found = self._store.stat([RECORD, LOCK])
            if not found and self._store.can_be_unmounted:  # what is written now might be lost
                raise FolderError("It has vanished, as if its disk were no longer mounted.")
            self._store.get([RECORD] * (RECORD in found), Path(scratch), unwatched)
            try:
                record = read_record(Path(scratch))
            except (FileNotFoundError, DamagedRecordError):
                return  # it is nobody's, and is mended by the next upload
            is_inherited = Path(scratch, RECORD).read_bytes() == self.inherits
        upload = upload_of(record)
        if not is_inherited and (upload is None or upload["writer"] != self._token):
            raise taken_over(self._store.address, record)


def taken_over(address: str, record: Record | None = None) -> LockedError:
    last = record["attempts"][-1] if record and record["attempts"] else {}
    who = f"process {last.get('pid')} on {last.get('host')}" if last else "another process"
    return LockedError(
        f"The mirror {address} is in use by {who}, which has written to it since this one read "
        "it. This one stops. Run only one at a time, or give each a mirror of its own."
    )
