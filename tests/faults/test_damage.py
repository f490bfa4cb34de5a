"""Each file of a run is damaged in turn. A rerun recovers exactly or refuses; it is never wrong."""

import os
import shutil
from pathlib import Path

import pytest

import steadyrun as sr
from steadyrun._folder import _lock
from steadyrun._format import FORMAT
from steadyrun._session import _provenance
from steadyrun.errors import SteadyrunError
from tests.faults.job import train
from tests.faults.power import read_tree, write_tree
from tests.run.training import kill_at
from tests.support import processes
from tests.support.bits import contents, flip_bit, outcome

STEPS = 4
OLD, NEW = "checkpoints/step-00000001", "checkpoints/step-00000002"
FILES = ["run.json", "config.yaml", "metrics.jsonl", "log.txt", ".lock"] + [
    f"{folder}/{name}"
    for folder in (OLD, NEW)
    for name in ("manifest.json", "gen0-rank0-000.safetensors", "gen0-rank0-001.safetensors")
]


def _killed_once_saved(folder):
    def hook(run):
        sr.console.info("A line for log.txt.")
        if run.step == 3:
            run._entered.checkpoints.wait()
        kill_at(3)(run)

    train(folder, STEPS, hook=hook)


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(_provenance, "_git", lambda: None)
    monkeypatch.setattr(_lock, "HEARTBEAT", 0.05)  # an owner who is not named is listened for


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """A run that was killed in its third step, its files, and the outcome that it is due."""
    root = tmp_path_factory.mktemp("damage")
    with processes.reaping():
        assert processes.start(_killed_once_saved, root / "run").wait() == -9
    assert sorted(contents(root / "run")) == sorted(FILES)
    train(root / "whole", STEPS)
    return root / "run", read_tree(root / "run"), outcome(root / "whole")


def _flipped(data, positions):
    return [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in positions]


def _rerun_with_each(killed, name, variants):
    """None stands for a missing file. Returns how many reruns were refused."""
    (run, tree, expected), refused = killed, 0
    for data in variants((_restored(run, tree) / name).read_bytes()):
        path = _restored(run, tree) / name
        path.unlink() if data is None else path.write_bytes(data)
        try:
            train(run, STEPS, save_every=STEPS)
        except SteadyrunError as error:
            assert Path(name).name in str(error), data
            assert read_tree(run / "checkpoints") == tree["checkpoints"], data
            refused += 1
        else:
            assert outcome(run) == expected, data
            assert sr.config.load(run / "config.yaml") == {"lr": 0.01}
    return refused


def _restored(run, tree):
    shutil.rmtree(run)
    write_tree(run, tree)
    return run


@pytest.mark.parametrize("name", FILES)
def test_flipped_truncated_emptied_or_missing(killed, name):
    def variants(data):
        middle = len(data) // 2
        return [*_flipped(data, [0, middle, len(data) - 2]), data[:middle], data[:-1], b"", None]

    refused = _rerun_with_each(killed, name, variants)
    assert bool(refused) == (name == "metrics.jsonl")  # nothing else is there only once


@pytest.mark.parametrize("key", [b"host", b"pid", b"pid_started", b"folder"])
def test_a_lock_that_lacks_a_key(killed, key):
    assert b'"%s"' % key in killed[1][".lock"]
    assert not _rerun_with_each(killed, ".lock", lambda data: [data.replace(b'"%s"' % key, b'"x"')])


def test_a_fork_says_so_if_it_cannot_take_the_history_along(killed, tmp_path, capsys):
    run, tree, expected = killed
    flip_bit(_restored(run, tree) / "metrics.jsonl", 0)
    train(tmp_path, STEPS, fork_from=run)
    assert "metrics.jsonl does not fit" in capsys.readouterr().err
    assert outcome(tmp_path)["model"] == expected["model"]


def test_a_flipped_name_in_the_newest_row_is_not_taken_for_a_new_metric(killed):
    assert not _rerun_with_each(
        killed, "metrics.jsonl", lambda data: _flipped(data, [data.rindex(b"loss")])
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run.json", "config.yaml", "metrics.jsonl"])
def test_every_byte_of_the_files_that_have_no_hash_of_their_own(killed, name):
    def variants(data):
        used = data.partition(b'"attempts": [')[0]  # a rerun only copies the earlier attempts
        return _flipped(data, [at for at, byte in enumerate(used) if byte not in b" \n"])

    # Any other refusal would cost a run its work for nothing.
    due = {
        "run.json": FORMAT ^ 1 > FORMAT,  # the version may turn into a newer one
        "metrics.jsonl": len(variants(killed[1][name].splitlines()[0])),  # it is nowhere else
    }
    assert _rerun_with_each(killed, name, variants) == due.get(name, 0)
