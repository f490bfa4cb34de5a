"""Stop a transfer before each of its operations in turn. A repeat must finish it."""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from steadyrun._store._address import open_store
from steadyrun._store._folder import FolderStore
from tests.remote.runs import moved, sound_steps, steadyrun, tensor_files, train, tree


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "ENOSPC", "EIO"])
@pytest.mark.parametrize("kind", ["first", "later"])
def test_a_pull_stopped_anywhere(run, copy, tmp_path, uninterrupted, fault, kind):
    start = tmp_path / "start"
    if kind == "later":
        moved("pull", run, start)
        train(run, stop_at=10)
    else:
        shutil.rmtree(run / "checkpoints/step-00000003")
    (run / "notes.txt").write_text("notes")
    scratch = tmp_path / "scratch"  # for what the killed processes leave
    scratch.mkdir()
    done = subprocess.run(
        [sys.executable, "-m", "tests.remote.faults", run, start, copy, fault],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TMPDIR": str(scratch)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 40
    assert tree(copy) == tree(start) | tree(run)  # as after each of the repeats
    assert train(copy) == uninterrupted


def _stop_after(patch, store, calls):
    """Interrupt when `store` has made this many changes."""
    counter = itertools.count(1)
    for name in ("put", "delete"):
        method = getattr(type(store), name)

        def counted(self, names, *rest, method=method):
            method(self, names, *rest)
            if names and next(counter) == calls:
                raise KeyboardInterrupt

        patch.setattr(type(store), name, counted)


def test_a_push_stopped_after_each_step(run, far, tmp_path, monkeypatch):
    size = sum(path.stat().st_size for path in tensor_files(run, 8))
    repeats = []
    for calls in itertools.count(1):
        place, copy = f"{far}/{calls}", tmp_path / f"copy-{calls}"
        with monkeypatch.context() as patch:
            _stop_after(patch, open_store(place), calls)
            if steadyrun("push", run, place, "--at", "last").status == 0:
                break
        repeats.append(moved("push", run, place, "--at", "last")["bytes"])
        moved("pull", place, copy)
        assert sound_steps(copy) == [8]
        assert open_store(place).files().keys() - {".lock"} == tree(copy).keys()
    # The third step sends the tensors, which are then not sent again.
    assert repeats[2:] == [0] * 5 and max(repeats) <= size


def test_debris_of_the_right_size_is_not_trusted(run, far, copy, tmp_path):
    moved("push", run, far, "--at", "6")
    debris = [path.relative_to(run).as_posix() for path in tensor_files(run, 8)]
    for name in debris:
        (tmp_path / "debris" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "debris" / name).write_bytes(bytes((run / name).stat().st_size))
    open_store(far).put(debris, tmp_path / "debris", int)
    moved("push", run, far)
    moved("pull", far, copy)
    assert tree(copy) == tree(run)


def test_each_manifest_follows_its_files_to_the_disk(run, copy, monkeypatch):
    durable, checked = set(), []
    fsync, replace = os.fsync, os.replace

    def syncing(descriptor):
        fsync(descriptor)
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        durable.add(path)
        durable.update((path, name) for name in (os.listdir(path) if path.is_dir() else ()))

    def replacing(staged, target):
        assert staged in durable
        if target.name == "manifest.json":
            for path in (*target.parent.glob("*.safetensors"), copy / "metrics.jsonl"):
                assert path in durable and (path.parent, path.name) in durable
            checked.append(target)
        replace(staged, target)

    monkeypatch.setattr(os, "fsync", syncing)
    monkeypatch.setattr(os, "replace", replacing)
    moved("pull", run, copy)
    assert len(checked) == 3


def test_files_that_arrived_before_an_interruption_are_not_fetched_again(run, copy, monkeypatch):
    get, first = FolderStore.get, tensor_files(run, 8)[0]

    def interrupted(store, names, *rest):
        if names and names[0].endswith(".safetensors"):
            get(store, [first.relative_to(run).as_posix()], *rest)
            raise KeyboardInterrupt
        get(store, names, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "get", interrupted)
        assert steadyrun("pull", run, copy, "--at", "last").status != 0
    assert not (copy / "checkpoints").exists()
    rest = sum(path.stat().st_size for path in tensor_files(run, 8)[1:])
    assert moved("pull", run, copy, "--at", "last")["bytes"] == rest
