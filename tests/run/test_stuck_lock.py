"""A lock whose host has died. The test holds it, as an NFS server would."""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from steadyrun._folder import Lock, _lock
from steadyrun._folder._file_lock import set_lock
from steadyrun.errors import LockedError
from tests.support.processes import results, start, wait_until


@pytest.fixture
def held(tmp_path):
    path = tmp_path / ".lock"
    path.write_text(json.dumps({"host": "elsewhere", "pid": 1, "folder": str(tmp_path)}))
    os.utime(path, (0, 0))
    with path.open("r+b") as stream:
        set_lock(stream.fileno(), held=True)
        yield stream


def mount(monkeypatch, kind):
    mounts = [SimpleNamespace(mountpoint="/", fstype=kind, opts="rw,local_lock=none")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(_lock, "HEARTBEAT", 0.05)
    monkeypatch.setattr(_lock, "SILENCE", 0.3)


def meanwhile(monkeypatch, action):
    """Do this whenever the claimant waits."""
    claimant = threading.current_thread()

    def sleep(seconds, sleep=time.sleep):
        sleep(seconds)
        if threading.current_thread() is claimant:
            action()

    monkeypatch.setattr(time, "sleep", sleep)


def contend(folder, name, count, silence=0):
    """From a host of its own. The winner keeps the folder until all have tried."""
    mount(patch := pytest.MonkeyPatch(), "nfs")
    patch.setattr(socket, "gethostname", lambda: name)
    patch.setattr(_lock, "SILENCE", silence)
    with suppress(LockedError), Lock(folder):
        (folder / name).touch()
        wait_until(lambda: len(list(folder.glob("tried-*"))) == count)
        return True
    (folder / name).touch()
    return False


@pytest.mark.parametrize("owner", ["named", "emptied"])
def test_on_nfs_3_one_of_many_reruns_takes_over(held, tmp_path, owner):
    if owner == "emptied":
        held.truncate(0)
        os.utime(held.name, (0, 0))
    reruns = [start(contend, tmp_path, f"tried-{n}", 4, silence=1.5) for n in range(4)]
    assert sorted(results(reruns)) == [False, False, False, True]
    with Lock(tmp_path):
        assert [path.name for path in tmp_path.glob(".*")] == [".lock"]


def test_a_holder_whose_clock_is_far_behind_keeps_the_folder(held, tmp_path, monkeypatch):
    mount(monkeypatch, "nfs")
    meanwhile(monkeypatch, lambda: os.utime(held.name, (1, 1)))
    with pytest.raises(LockedError, match="on elsewhere"):
        Lock(tmp_path)
    assert os.path.samestat(os.stat(held.name), os.fstat(held.fileno()))


def test_a_holder_that_only_stalled_learns_that_it_has_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(Lock, "_beat", lambda self: None)
    stalled = Lock(tmp_path)
    with stalled:
        os.utime(tmp_path / ".lock", (0, 0))
        assert start(contend, tmp_path, "tried-0", 1).result
        assert stalled.lost


def test_a_lease_is_waited_out_and_never_broken(held, tmp_path, monkeypatch):
    mount(monkeypatch, "nfs4")
    with pytest.raises(LockedError):
        Lock(tmp_path)
    meanwhile(monkeypatch, lambda: set_lock(held.fileno(), held=False))
    with Lock(tmp_path):
        assert os.path.samestat(os.stat(held.name), os.fstat(held.fileno()))
