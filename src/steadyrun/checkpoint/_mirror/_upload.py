"""One round of uploads, in an order that leaves the mirror resumable wherever it stops.

First the tensor files, then the history, the manifests and run.json, which commits them. Only then
is anything deleted.
"""

from __future__ import annotations

import shutil
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from steadyrun import console, paths
from steadyrun._format import (
    CHECKPOINTS,
    CONFIG,
    LOG,
    MANIFEST,
    METRICS,
    RECORD,
    Record,
    as_plain,
    digest,
    folder_for,
    read_manifest,
    read_record,
)
from steadyrun._store import TRANSIT, Stat
from steadyrun.checkpoint._mirror._copy import SPARE_METRICS, Copy, Pen, abandoned_after
from steadyrun.checkpoint._mirror._crew import Crew
from steadyrun.checkpoint._mirror._files import (
    Listed,
    Shelf,
    begins_with,
    items_of,
    name_of,
    needed_with,
    step_of,
)
from steadyrun.checkpoint._series import Standing, surplus
from steadyrun.errors import FolderError


class _Plan(NamedTuple):
    record: Record
    local: dict[int, Listed]
    stale: set[int]  # on the mirror, and no longer this run's past
    todo: dict[int, Listed]
    has_more: bool


class Uploader:
    def __init__(
        self, copy: Copy, crew: Crew, run_dir: Path, keepers: Collection[int], lock: threading.RLock
    ) -> None:
        self._copy, self._store, self._crew, self._token = copy, copy.store, crew, crew.token
        self._run_dir, self._keepers, self._shelf = run_dir, keepers, Shelf(run_dir)
        self._out = paths.ensure_dir(copy.local / ".out")
        self.pen = Pen(copy.store, crew.token)
        self.pen.versions[RECORD] = copy.version
        with suppress(FileNotFoundError):
            self.pen.inherits = (copy.local / RECORD).read_bytes()
        self._sent: dict[str, tuple[int, str]] = {}  # files whose manifest has not followed yet
        self._texts: dict[str, str] = {}  # the hash of each as it was last written
        self.damage: dict[int, str] = {}  # of checkpoints here, which cannot be sent
        self._is_littered = True
        self.lock = lock
        self.in_transit: set[int] = set()
        self.outrun: set[int] = set()  # on the mirror, and later than where the run went on
        self.has_ended = False
        self.arrivals = 0

    def claim(self) -> None:
        """Become the writer, unless another has written since the mirror was read."""
        own, old = read_record(self._run_dir), self._copy.record
        if old is None:
            old = own.copy()
            old.pop("rollbacks", None)  # they come with the checkpoints that they have led to
        self._commit({**old, "status": "running", "attempts": own["attempts"]}, self._copy.held)

    def is_behind(self) -> bool:
        held, local = self._copy.held, self._shelf.read()
        return any(step not in held or held[step].digest != local[step].digest for step in local)

    def lasting(self) -> dict[int, Listed]:
        """What the mirror will hold once it has caught up. Any upload may delete the rest."""
        with self.lock:
            local = self._shelf.read()
        return _pruned(dict(self._copy.held) | local, local)

    def round(self) -> bool:
        """Upload what is most urgent, and return whether more remains."""
        is_littered, self._is_littered = self._is_littered, True
        files, held = self._store.files(), self._copy.held
        self.pen.confirm()
        self._forget_what_is_lost(files)
        try:
            plan = self._plan()
            self._clear_the_way(plan, files)
            arrived = self._send_tensors(plan)
        finally:
            self.in_transit = set()
        kept = {step: one for step, one in held.items() if step not in plan.stale} | arrived
        if plan.local and not kept:
            return self._has_more(plan, arrived)
        self._commit_round(plan, arrived, _pruned(kept, plan.local), files)
        if is_littered or self.has_ended:
            with suppress(FolderError):  # it takes a permission of its own
                self._store.clear_unfinished(_is_ours)
        self._is_littered = False
        return self._has_more(plan, arrived)

    def _has_more(self, plan: _Plan, arrived: dict[int, Listed]) -> bool:
        return plan.has_more or len(arrived) < len(plan.todo)

    def damage_to_newest(self) -> str | None:
        local = self._shelf.read()
        return self.damage.get(max(local)) if local else None

    def _forget_what_is_lost(self, files: dict[str, Stat]) -> None:
        """So that what somebody has deleted from the mirror goes there again."""
        sizes = {name: stat.size for name, stat in files.items()}
        for step, one in list(self._copy.held.items()):
            found = (
                sizes.get(name_of(step, name)) == size for name, (size, _) in one.files.items()
            )
            if name_of(step, MANIFEST) not in sizes or not all(found):
                del self._copy.held[step]
        self._sent = {name: file for name, file in self._sent.items() if name in sizes}
        self._texts = {name: text for name, text in self._texts.items() if name in sizes}

    def _plan(self) -> _Plan:
        """Take copies of the small files, and keep the chosen checkpoints from being pruned."""
        held = self._copy.held
        with self.lock:
            record = read_record(self._run_dir)
            local = {s: x for s, x in self._shelf.read().items() if s not in self.damage}
            self.outrun.intersection_update(held)
            floor = abandoned_after(record, self._copy.record)
            stale = {step for step in held if step > floor or step in self.outrun}
            missing = [
                step
                for step, one in local.items()
                if step in stale or step not in held or held[step].digest != one.digest
            ]
            chosen = _most_urgent(missing, local)
            self.in_transit = set(chosen)
            shutil.rmtree(self._out)
            self._out.mkdir()
            for name in (*(name_of(step, MANIFEST) for step in chosen), CONFIG, LOG):
                with suppress(FileNotFoundError):
                    shutil.copyfile(self._run_dir / name, paths.ensure_parent(self._out / name))
            todo = {step: Listed.read(self._out, step) for step in chosen}
            known = {step: one for step, one in held.items() if step not in stale} | local | todo
            self._copy_history(known[max(known)] if known else None)
        return _Plan(record, local, stale, todo, len(missing) > len(chosen))

    def _copy_history(self, newest: Listed | None) -> None:
        """While the run goes on, only up to the checkpoint: the last row may be half written."""
        with open(self._out / METRICS, "wb") as copy:
            with suppress(FileNotFoundError), open(self._run_dir / METRICS, "rb") as history:
                shutil.copyfileobj(history, copy)
            if not self.has_ended:
                copy.seek(min(copy.tell(), newest.meta.metrics.size if newest else 0))
                copy.truncate()
                copy.write(newest.meta.metrics.tail.encode() if newest else b"")

    def _clear_the_way(self, plan: _Plan, files: dict[str, Stat]) -> None:
        held = self._copy.held
        clashing = {
            step
            for step, one in plan.todo.items()
            if step in held and (step in plan.stale or one.clashes_with(held[step]))
        }
        if clashing and self._copy.record is not None:
            self._commit(self._copy.record, {s: x for s, x in held.items() if s not in clashing})
        coming = _names(plan.todo)
        self._sent = {name: file for name, file in self._sent.items() if coming.get(name) == file}
        wanted = {*_names(held), *self._sent}
        self._delete([n for n in files if step_of(n) in plan.todo and n not in wanted], files)

    def _send_tensors(self, plan: _Plan) -> dict[int, Listed]:
        """Returns the checkpoints whose files are all there."""
        there, coming = {*_names(self._copy.held), *self._sent}, _names(plan.todo)
        items = [
            item
            for step in plan.todo
            for item in items_of(read_manifest(folder_for(self._out, step), shards=False)).values()
            if name_of(step, item.name) not in there
        ]
        report = self._crew.send(items, self._keepers)
        self._sent |= {(n := name_of(item.step, item.name)): coming[n] for item in report.sent}
        self.arrivals += len(report.sent)
        damage = {item.step: why for item, why in report.damage.items()}
        with self.lock:
            if abandoned_after(read_record(self._run_dir), plan.record) < max(plan.todo, default=0):
                self._sent = {}
                return {}  # the files may have been those of the new branch
            now = self._shelf.read() if damage else {}
        if report.failure is not None:
            raise report.failure.error
        for step, why in damage.items():
            if step in now and now[step].digest == plan.todo[step].digest:  # or it was saved anew
                self.damage[step] = why
                console.get_logger().warning("%s It does not go to the mirror.", why)
        return {step: one for step, one in plan.todo.items() if step not in damage}

    def _commit_round(
        self,
        plan: _Plan,
        arrived: dict[int, Listed],
        kept: dict[int, Listed],
        files: dict[str, Stat],
    ) -> None:
        held, history = self._copy.held, self._out / METRICS
        if not held or begins_with(history, held[max(held)].meta.metrics):
            self._write_text(METRICS, history, files)  # or else only once the commit is made
        self._write_text(SPARE_METRICS, history, files)
        for step in sorted(arrived):
            name = name_of(step, MANIFEST)
            self.pen.write(name, self._out / name, exists=name in files)
            (self._out / name).replace(paths.ensure_parent(self._copy.local / name))
            if step in held:  # it is amended, and that needs no commit
                held[step] = arrived[step]
        for name in (CONFIG, LOG):
            if (self._out / name).exists():
                self._write_text(name, self._out / name, files)
        self._commit(plan.record, kept)
        self.outrun -= plan.stale
        self._write_text(METRICS, history, files)

        wanted = _names(kept)
        names = {*files, *self._sent, *(name_of(step, MANIFEST) for step in arrived)}
        waste = [n for n in names if step_of(n) is not None and n not in wanted]
        waste += [n for n in files if n.startswith(f"{TRANSIT}/")]
        self._delete(waste, files)
        self._sent = {}

    def _write_text(self, name: str, source: Path, files: dict[str, Stat]) -> None:
        if self._texts.get(name) != (text := digest(source.read_bytes())):
            self._texts.pop(name, None)  # a write that fails may have happened all the same
            self.pen.write(name, source, exists=name in files)
            self._texts[name] = text

    def _commit(self, record: Record, held: dict[int, Listed]) -> None:
        record, newest = record.copy(), max(held, default=None)
        record.pop("mirror", None)
        *earlier, last = record["attempts"]
        last = {**last, "upload": {"writer": self._token, "checkpoints": sorted(held)}}
        record["attempts"] = [*earlier, last]
        if newest != record["checkpoint"]:  # it describes the mirror, and not the folder
            record["checkpoint"], record["step"] = newest, newest or 0
            record["best"] = None if newest is None else as_plain(held[newest].meta.best)
            record["status"] = "stopped" if record["status"] == "finished" else record["status"]
        self.pen.write_record(record, self._out)
        for step in self._copy.held.keys() - held.keys():
            del self._copy.held[step]
            shutil.rmtree(folder_for(self._copy.local, step), ignore_errors=True)
        self._copy.held.update(held)
        self._copy.record = record

    def _delete(self, names: list[str], files: dict[str, Stat]) -> None:
        """Manifests first, so that what a kill leaves is debris to every reader."""
        manifests = {name for name in names if name.endswith(f"/{MANIFEST}")}
        for batch in filter(None, (manifests, set(names) - manifests)):
            self._store.delete(sorted(batch))
        for name in names:
            files.pop(name, None)


def _is_ours(name: str) -> bool:
    """Other runs may have their mirrors beneath this one."""
    return "/" not in name or name.startswith(f"{CHECKPOINTS}/")


def _most_urgent(missing: list[int], local: dict[int, Listed]) -> list[int]:
    """The newest with those that it needs, and one that is kept. Any other only when idle."""
    if not missing:
        return []
    newest = max(local)
    urgent = [*needed_with(local[newest].meta, missing), *[newest] * (newest in missing)]
    kept = [s for s in sorted(missing) if s not in urgent and Standing.of(local[s].meta).kept]
    return urgent + kept[:1] or [max(missing)]


def _pruned(held: dict[int, Listed], local: Collection[int]) -> dict[int, Listed]:
    if not held:
        return {}
    meta = held[max(held)].meta
    standings = [Standing.of(held[step].meta) for step in sorted(held)]
    gone = {one.step for one in surplus(standings, meta.keep, {*local, *needed_with(meta, held)})}
    return {step: one for step, one in held.items() if step not in gone}


def _names(checkpoints: dict[int, Listed]) -> dict[str, tuple[int, str]]:
    return {
        name_of(step, name): file
        for step, one in checkpoints.items()
        for name, file in (*one.files.items(), (MANIFEST, (0, one.digest)))
    }
