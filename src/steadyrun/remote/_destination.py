"""The writes of a transfer, in an order that leaves a usable copy wherever they stop.

For each checkpoint: its files, verified; the metrics that it resumes with; its manifest; and then
run.json, which so names only a checkpoint that is there.
"""

from __future__ import annotations

import filecmp
import posixpath
import shutil
from collections.abc import Sequence
from pathlib import Path

from steadyrun import paths
from steadyrun._folder import Record
from steadyrun._format import CHECKPOINTS, MANIFEST, RECORD, checkpoint_folders, digest
from steadyrun._store import TRANSIT, FolderStore, Progress, Stat, folders_above, unwatched
from steadyrun.errors import DamagedCheckpointError, FolderError, LockedError
from steadyrun.remote import _conflicts, _hashes
from steadyrun.remote._copied_record import as_copied
from steadyrun.remote._hashes import Content
from steadyrun.remote._view import TEXTS, View, folder_of, manifest_of


class Destination:
    """Of the two stores, one at least is a folder here: that is where files are verified."""

    def __init__(self, view: View, source: View, record: Record, progress: Progress) -> None:
        self._view, self._source, self._record, self._progress = view, source, record, progress
        self._store, self._files = view.store, view.files
        self.manifests = {
            step: manifest
            for step, manifest in view.manifests.items()
            if not self._of_wrong_size(_hashes.contents(manifest))
        }

    def add_checkpoint(self, step: int) -> bool:
        """Returns whether anything was missing. Raises DamagedCheckpointError for a bad source."""
        manifest, content = self._source.manifests[step], self._source.read(manifest_of(step))
        expected = _hashes.contents(manifest)
        # Files elsewhere cannot be rehashed, so a label says which manifest is to follow them.
        label = f"{folder_of(step)}/{TRANSIT}-{digest(content)}"
        is_known = step in self._view.manifests or label in self._files
        if isinstance(self._store, FolderStore):
            missing = list(_hashes.faults(self._store.root, list(expected), expected))
        else:
            missing = self._of_wrong_size(expected) if is_known else list(expected)
        if (held := self.manifests.get(step)) and not missing:
            # After the loop, a run may mark its checkpoint as kept, or add metrics to it.
            is_newly_kept = manifest.run.kept and not held.run.kept
            if not is_newly_kept and held.run.metrics == manifest.run.metrics:
                return False

        self.manifests.pop(step, None)
        local = self._gather(step, missing, expected)
        self._claim()
        if not is_known:
            self._clear(folder_of(step), sparing=expected.keys() - missing)
            self._put(label, b"")
        self._store.put(missing, local, self._progress.advance)
        self._expect_no_writer()
        if lost := self._of_wrong_size(expected):
            raise DamagedCheckpointError(f"{lost[0]} did not arrive in {self._store.address}.")
        self._store.sync([*expected, *self._put_texts()])
        self._put(manifest_of(step), content)
        self._store.sync([manifest_of(step)])
        self.manifests[step] = manifest
        self.write_record()
        return True

    def write_record(self) -> None:
        self._claim()
        self._store.sync(self._put_texts())
        record = as_copied(self._record, self._source, self.manifests)
        content = f"{paths.strict_json(record, indent=2)}\n".encode()
        if RECORD not in self._files or self._view.read(RECORD) != content:
            self._put(RECORD, content)
            self._store.sync([RECORD])
            self._files = self._store.files()

    def add_others(self) -> list[str]:
        """Copy the user's own files, such as samples. Returns why some were left out."""
        names, notes = [], []
        for name, new in sorted(self._source.files.items()):
            parts, old = name.split("/"), self._files.get(name)
            if parts[0] in (CHECKPOINTS, RECORD, *TEXTS) or any(p[:1] in ("", ".") for p in parts):
                continue  # among them a bucket's keys with "..", which would leave the folder
            if not new.is_plain:
                notes.append(f"Left out {name}, which is a symlink or a special file.")
            elif any(folder in self._files for folder in folders_above([name])):
                notes.append(f"Left out {name}: a file or symlink is where its folder would be.")
            elif old and self._store.keeps_times and old.modified > new.modified:
                notes.append(f"Left {name} as it is, since it is newer in {self._store.address}.")
            elif not old or old.size != new.size or old.modified < new.modified:
                names.append(name)
        if names:
            self._progress.begin("other files", sum(self._source.files[n].size for n in names))
            local = self._fetch(names)
            names = [name for name in names if (local / name).exists()]
            self._store.put(names, local, self._progress.advance)
        return notes

    def tidy(self) -> None:
        """Delete what interrupted transfers have left, and nothing else."""
        marks = [name for name in self._files if _is_mark(name)]
        labelled = {posixpath.dirname(name) for name in marks} - {""}
        waste = [
            name
            for name in self._files
            if (folder := posixpath.dirname(name)) in labelled and name not in marks
            if f"{folder}/{MANIFEST}" not in self._files or posixpath.basename(name)[0] == "."
        ]
        self._store.delete(waste)
        self._store.delete(marks)

    def _gather(self, step: int, missing: list[str], expected: dict[str, Content]) -> Path:
        """A folder on this machine in which the `missing` files have been verified."""
        if isinstance(self._store, FolderStore):
            missing = self._stage_what_is_here(self._store, missing, expected)
        self._progress.begin(Path(folder_of(step)).name, sum(expected[n].size for n in missing))
        try:
            local = self._fetch(missing)
        except OSError:
            if not isinstance(self._source.store, FolderStore):
                raise
            local = self._source.store.root  # a bad sector there is damage, like a flipped bit
            for error in _hashes.faults(local, missing, expected).values():
                raise DamagedCheckpointError(self._source.placed(error, local)) from error
            raise
        for error in _hashes.faults(local, missing, expected).values():
            if isinstance(self._store, FolderStore) and isinstance(error.__cause__, OSError):
                raise error.__cause__  # the fault of this disk, and not of the source
            raise DamagedCheckpointError(self._source.placed(error, local))
        return local

    def _stage_what_is_here(
        self, store: FolderStore, missing: list[str], expected: dict[str, Content]
    ) -> list[str]:
        """Reuse an interrupted transfer's files, and frozen weights. Returns what must move."""
        for step, folder in checkpoint_folders(store.staging).items():
            if step not in self._source.manifests:
                shutil.rmtree(folder)
        donors = {
            content: name
            for manifest in self.manifests.values()
            for name, content in _hashes.contents(manifest).items()
        }
        for name in missing:
            if (donor := donors.get(expected[name])) and (store.root / donor).exists():
                # Not a link: one damaged file must not ruin every checkpoint.
                shutil.copyfile(store.root / donor, paths.ensure_parent(store.staging / name))
        return list(_hashes.faults(store.staging, missing, expected))

    def _fetch(self, names: Sequence[str]) -> Path:
        if isinstance(self._store, FolderStore):
            for name in names:
                (self._store.staging / name).unlink(missing_ok=True)
            self._source.store.get(names, self._store.staging, self._progress.advance)
            return self._store.staging
        if isinstance(self._source.store, FolderStore):
            return self._source.store.root
        raise FolderError("One end of a transfer must be a folder on this machine.")

    def _of_wrong_size(self, expected: dict[str, Content]) -> list[str]:
        found = {name: self._files[name].size for name in expected if name in self._files}
        return [name for name, content in expected.items() if found.get(name) != content.size]

    def _expect_no_writer(self) -> None:
        """List it again. Only a folder here can be locked, so elsewhere a run could have begun."""
        before, self._files = self._files.get(RECORD), self._store.files()
        if self._files.get(RECORD) != before:
            raise LockedError(
                f"{self._store.address} is in use: another process has just written to it. Wait "
                "for that to end, or copy to another folder."
            )

    def _claim(self) -> None:
        claim = _conflicts.claim_for(self._record)
        if RECORD not in self._files and claim not in self._files:
            self._put(claim, b"")
            self._store.sync([claim])

    def _clear(self, folder: str, sparing: set[str]) -> None:
        debris = [n for n in self._files if posixpath.dirname(n) == folder and n not in sparing]
        if debris:
            self._expect_no_writer()
            self._store.delete(debris)

    def _put_texts(self) -> list[str]:
        new, old = self._source.local, self._view.local
        changed = [
            name
            for name in TEXTS
            if (new / name).exists()
            if not (old / name).exists() or not filecmp.cmp(new / name, old / name, False)
        ]
        self._store.put(changed, new, unwatched)
        for name in changed:
            shutil.copyfile(new / name, old / name)
        return changed

    def _put(self, name: str, content: bytes) -> None:
        paths.ensure_parent(self._view.local / name).write_bytes(content)
        self._store.put([name], self._view.local, unwatched)
        self._files = self._files | {name: Stat(len(content), 0)}


def _is_mark(name: str) -> bool:
    """A claim or a label, or rsync's temporary file for one."""
    folder, base = posixpath.split(name)
    in_place = not folder or folder.startswith(f"{CHECKPOINTS}/step-")
    return in_place and base.startswith((f"{TRANSIT}-", f".{TRANSIT}-"))
