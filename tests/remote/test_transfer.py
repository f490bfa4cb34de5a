"""What arrives, in each kind of store."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from itertools import cycle

import pytest
from msgspec.structs import force_setattr

import steadyrun as sr
from steadyrun._format import _manifest, _verify
from steadyrun._format._layout import folder_for, has_manifest
from steadyrun._format._manifest import read_manifest, write_manifest
from steadyrun._report._summary import summarize
from steadyrun._store import _folder as _folder_store
from steadyrun._store._address import open_store
from steadyrun._store._folder import FolderStore
from steadyrun._store._store import Stat
from steadyrun.checkpoint._series import remove_checkpoint
from steadyrun.remote._destination import Destination
from tests.remote.runs import (
    flip_a_bit,
    moved,
    record,
    save_after_the_loop,
    sound_steps,
    steadyrun,
    tensor_files,
    train,
    tree,
)
from tests.support import processes


def test_there_and_back_resumes_exactly(run, far, copy, uninterrupted):
    (run / "samples").mkdir()
    (run / "samples/1.txt").write_text("a sample")
    before = tree(run)
    assert moved("push", run, far)["copied"] == [3, 6, 8]
    assert moved("pull", far, copy)["checkpoint"] == 8
    assert tree(copy) == tree(run) == before
    assert train(copy) == uninterrupted
    assert record(copy)["attempts"][-1]["from_step"] == 8


def test_a_repeat_moves_only_what_is_new(run, far, copy):
    (run / "notes.txt").write_text("notes")
    legs = [("push", run, far), ("pull", far, copy)]
    for leg in legs:
        moved(*leg)
    for leg in legs:
        report = moved(*leg)
        assert (report["copied"], report["present"], report["bytes"]) == ([], [3, 6, 8], 0)
    train(run, stop_at=10)
    sizes = [path.stat().st_size for path in tensor_files(run, 10)]
    for leg in legs:
        report = moved(*leg)
        assert report["copied"] == [10]
        assert 0 < report["bytes"] <= sum(sizes)
    assert report["bytes"] == sizes[0]  # the frozen weights were here already
    assert sound_steps(copy) == [3, 6, 8, 10]


@pytest.mark.parametrize(("at", "step"), [("last", 16), ("best", 3), ("14", 14)])
def test_one_checkpoint(run, copy, uninterrupted, at, step):
    train(run)
    (run / "large.bin").write_text("not asked for")
    moved("pull", run, copy, "--at", at)
    assert sound_steps(copy) == [step]
    assert not (copy / "large.bin").exists()
    assert summarize(copy).status == ("finished" if at == "last" else "stopped")
    assert train(copy) == uninterrupted
    assert record(copy)["attempts"][-1]["from_step"] == step


@pytest.mark.parametrize("order", [("last", "best"), ("best", "last")])
def test_last_and_best_add_up(run, copy, order):
    for at in order:
        moved("pull", run, copy, "--at", at)
    assert sound_steps(copy) == [3, 8]
    assert record(copy) == record(run)


def test_a_checkpoint_that_was_marked_as_kept_since_is_so_in_the_copy(run, copy):
    moved("pull", run, copy)
    manifest = read_manifest(folder_for(run, 8))
    force_setattr(manifest.meta, "kept", True)
    write_manifest(manifest)
    assert moved("pull", run, copy)["bytes"] == 0
    assert tree(copy) == tree(run)


def test_a_save_after_the_loop_is_carried(run, far, copy, tmp_path):
    stale = shutil.copytree(run, tmp_path / "stale")
    for value in (None, 1.0, 2.0):
        if value:
            save_after_the_loop(run, 8, value)
        for leg in (("push", run, far), ("pull", far, copy)):
            assert moved(*leg)["copied"] == ([8] if value else [3, 6, 8])
        assert tree(copy) == tree(run)
        assert open_store(far).files().keys() - {".lock"} == tree(run).keys()
    assert sr.load_weights(copy)["w"].eq(2).all()
    assert "a save of its own after step 8" in steadyrun("push", stale, far).err


def test_a_manifest_that_is_replaced_in_mid_copy_is_no_damage(run, copy, monkeypatch):
    save_after_the_loop(run, 8, 1.0)
    get, pending = FolderStore.get, [2.0]

    def overtaken(store, names, *rest):
        if names and names[0].endswith(".safetensors") and pending:
            save_after_the_loop(run, 8, pending.pop())
        get(store, names, *rest)

    monkeypatch.setattr(FolderStore, "get", overtaken)
    moved("pull", run, copy)
    assert tree(copy) == tree(run)


def test_a_transfer_is_linear_in_checkpoints(tmp_path, far, copy, monkeypatch):
    """No store is listed for each checkpoint, and run.json is not written for each."""
    with sr.Run(tmp_path / "many", save_every=1, keep=7) as run:
        run.track(count=(count := {}))
        for step in run.steps(steps=7):
            count["steps"] = step
    calls = Counter()

    def counted(kind, name):
        real = getattr(kind, name)

        def method(store, *args):
            calls.update([name] if name == "files" else args[0])
            return real(store, *args)

        monkeypatch.setattr(kind, name, method)

    for kind in {FolderStore, type(open_store(far))}:
        counted(kind, "files"), counted(kind, "put")
    for words in (("push", run.dir, far), ("pull", far, copy)):
        calls.clear()
        assert len(moved(*words)["copied"]) == 7
        assert calls.pop("files") <= 5 and set(calls.values()) == {1}


def test_a_run_that_saves_and_prunes_meanwhile(tmp_path, via, copy):
    live, settings = tmp_path / "live", {"steps": 10_000, "pause": 1.0 if via else 0.15}
    child = processes.start(train, live, **settings)
    processes.wait_until(lambda: has_manifest(folder_for(live, 3)))
    while moved("pull", f"{via}{live}", copy)["checkpoint"] < (8 if via else 14):
        assert sound_steps(copy)
        assert summarize(copy).status == "stopped"
    assert child.exit_code is None
    steps = sound_steps(copy)[-1] + 2
    assert train(copy, steps=steps) == train(tmp_path / "plain", steps=steps)


def test_a_checkpoint_that_is_committed_just_after_the_listing_is_no_damage(run, copy, monkeypatch):
    files, is_too_early = FolderStore.files, cycle([True, False])

    def listing(store):
        found = files(store)
        if store.root == run and next(is_too_early):
            del found["checkpoints/step-00000008/manifest.json"]
        return found

    monkeypatch.setattr(FolderStore, "files", listing)
    assert moved("pull", run, copy)["copied"] == sound_steps(copy) == [3, 6, 8]


@pytest.mark.parametrize("at", [[], ["--at", "last"]])
def test_a_checkpoint_that_is_pruned_in_mid_copy_is_no_damage(run, copy, monkeypatch, at):
    get, pending = FolderStore.get, [True]

    def overtaken(store, names, *rest):
        if names and names[0].endswith(".safetensors") and pending and pending.pop():
            get(store, names[:1], *rest)
            train(run, stop_at=12)
            names = names[1:]
        get(store, names, *rest)

    monkeypatch.setattr(FolderStore, "get", overtaken)
    moved("pull", run, copy, *at)
    assert sound_steps(copy) == ([12] if at else [3, 10, 12])
    assert not list(copy.rglob(".transfer*"))


def test_a_checkpoint_that_is_pruned_in_mid_push_leaves_nothing(run, far, copy, monkeypatch):
    claim, pending = Destination._claim, [True]

    def overtaken(destination):
        if pending and pending.pop():
            train(run, stop_at=12)
        claim(destination)

    monkeypatch.setattr(Destination, "_claim", overtaken)
    newest = moved("push", run, far)["checkpoint"]
    assert moved("pull", far, copy)["checkpoint"] == newest == sound_steps(copy)[-1]
    assert open_store(far).files().keys() - {".lock"} == tree(copy).keys()


def test_a_copy_of_a_killed_run_says_so(tmp_path, copy, uninterrupted):
    child = processes.start(train, tmp_path / "live", hold=5)
    processes.wait_until(lambda: has_manifest(folder_for(tmp_path / "live", 4)))
    child.signal(signal.SIGKILL)
    child.wait()
    moved("pull", tmp_path / "live", copy)
    assert record(copy)["status"] == "killed"
    assert train(copy) == uninterrupted


def test_a_run_without_a_checkpoint_yet(tmp_path, copy, uninterrupted):
    live = tmp_path / "live"
    processes.start(train, live, hold=1)
    processes.wait_until((live / "config.yaml").exists)
    assert "no checkpoint yet" in steadyrun("pull", live, copy, "--at", "last").err
    assert moved("pull", live, copy)["checkpoint"] is None
    assert train(copy) == uninterrupted


def test_a_row_that_was_read_while_it_was_rewritten_is_cut_off(run, copy):
    whole = (run / "metrics.jsonl").read_bytes()
    (run / "metrics.jsonl").write_bytes(whole + b'"score": 2}\n{"step": 9}\n{"st')
    moved("pull", run, copy)
    assert (copy / "metrics.jsonl").read_bytes() == whole


def name_a_file_outside(folder):
    document = json.loads((folder / "manifest.json").read_text())
    del document["steadyrun_hash"]
    name = next(iter(document["files"]))
    shutil.copy(folder / name, folder.parents[2] / "outside.safetensors")
    text = json.dumps(document).replace(name, "../../../outside.safetensors")
    (folder / "manifest.json").write_bytes(_manifest.seal(json.loads(text)))


DAMAGE = {
    "a flipped bit": lambda folder: flip_a_bit(next(folder.glob("*.safetensors"))),
    "a lost file": lambda folder: next(folder.glob("*.safetensors")).unlink(),
    "a damaged manifest": lambda folder: flip_a_bit(folder / "manifest.json"),
    "a lost manifest": lambda folder: (folder / "manifest.json").unlink(),
    "a name outside": name_a_file_outside,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_left_behind(run, via, tmp_path, uninterrupted, damage):
    DAMAGE[damage](folder_for(run, 8))
    copy = tmp_path / "elsewhere/copy"
    done = steadyrun("pull", f"{via}{run}", copy, "--at", "last")
    assert done.status == 1
    assert f"Checkpoint {via}{run}/checkpoints/step-00000008 is damaged" in done.err
    assert "steps 3, 6." in done.err and tree(copy) == {}
    assert steadyrun("pull", f"{via}{run}", copy).status == 1
    assert os.listdir(copy.parent) == ["copy"]
    assert sorted(os.listdir(copy / "checkpoints")) == ["step-00000003", "step-00000006"]
    assert moved("pull", f"{via}{run}", copy, "--at", "best")["present"] == [3]
    assert train(copy) == uninterrupted


def test_damage_is_not_pushed(run, far, copy):
    flip_a_bit(tensor_files(run, 6)[0])
    done = steadyrun("push", run, far, "--json")
    assert (done.status, json.loads(done.out)["copied"]) == (1, [3, 8])
    moved("pull", far, copy)
    assert sound_steps(copy) == [3, 8]


def test_a_bad_sector_is_damage(run, copy, monkeypatch):
    bad = tensor_files(run, 8)[0]

    def failing(path, *args, **kwargs):
        if path == bad:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return open(path, *args, **kwargs)

    for module in (_folder_store, _verify):
        monkeypatch.setattr(module, "open", failing, raising=False)
    assert "step-00000008 is damaged" in steadyrun("pull", run, copy).err
    assert sound_steps(copy) == [3, 6]


def test_with_no_intact_checkpoint_no_run_appears(run, copy):
    for step in (3, 6, 8):
        flip_a_bit(tensor_files(run, step)[0])
    done = steadyrun("pull", run, copy)
    assert (done.status, done.out, tree(copy)) == (1, "", {})
    assert "Nothing was copied" in done.err


def test_damaged_metrics_are_reported_and_replace_no_sound_ones(run, copy, tmp_path):
    moved("pull", run, copy)
    before = tree(copy)
    (run / "metrics.jsonl").write_text("")
    assert steadyrun("pull", run, copy).status == 1
    assert tree(copy) == before
    done = steadyrun("pull", run, tmp_path / "other", "--json")
    assert (done.status, json.loads(done.out)["copied"]) == (1, [3, 6, 8])
    assert "metrics.jsonl" in done.err


@pytest.mark.parametrize("damage", ["a flipped bit", "a lost file", "a damaged manifest"])
def test_a_repeat_mends_the_copy(run, copy, damage):
    moved("pull", run, copy)
    DAMAGE[damage](folder_for(copy, 8))
    (copy / "metrics.jsonl").write_text('{"step": 99}\n')
    assert moved("pull", run, copy)["copied"] == [8]
    assert tree(copy) == tree(run)


def test_other_files_are_updated_unless_the_copys_are_newer(run, via, copy):
    for name in ("grows.txt", "edited.txt", ".hidden"):
        (run / name).write_text("one")
        os.utime(run / name, (1e9, 1e9))
    (run / "link").symlink_to("grows.txt")
    moved("pull", f"{via}{run}", copy)
    (run / "grows.txt").write_text("two")
    (copy / "edited.txt").write_text("mine")
    warnings = moved("pull", f"{via}{run}", copy)["warnings"]
    assert [(copy / name).read_text() for name in ("grows.txt", "edited.txt")] == ["two", "mine"]
    assert not os.path.lexists(copy / "link") and not (copy / ".hidden").exists()
    assert "edited.txt" in warnings[0] and "link" in warnings[1]


def test_names_are_plain_text(run, far, tmp_path, monkeypatch):
    name = """-a  b 'c' "d" $(e) [f]* é"""
    # SeaweedFS takes a backslash for a slash.
    odd = ["tab\tstop"] if far.startswith("s3://") else ["back\\#101", "line\nbreak"]
    for other in (name, "# x", *odd):
        (run / other).write_text(other)
    monkeypatch.chdir(tmp_path)
    assert steadyrun("push", run, f"{far}/{name}").status == 0
    done = steadyrun("pull", "--", f"{far}/{name}", name)
    assert tree(tmp_path / name) == tree(run)
    assert done.out == f"Copied 3 checkpoints. {name} resumes from step 8.\n"


def test_progress_in_a_file_is_plain_lines(run, copy):
    lines = steadyrun("pull", run, copy).err.splitlines()
    assert [line.partition(" (")[0] for line in lines] == [
        f"Copying step-0000000{step}" for step in (8, 6, 3)
    ]


def test_a_terminal_gets_bars_and_torch_is_not_imported(run, copy):
    script = (
        "import sys, steadyrun.cli\n"
        "try: steadyrun.cli.main()\n"
        "finally: print('torch' in sys.modules)"
    )
    reader, terminal = os.openpty()
    done = subprocess.run(
        [sys.executable, "-c", script, "pull", run, copy],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "80", "PYTHONUTF8": "1"},
        check=True,
    )
    shown = os.read(reader, 2**16).decode(errors="replace")
    os.close(reader), os.close(terminal)
    assert done.stdout.endswith(b"False\n")
    assert "step-00000008" in shown and "━" in shown and "Copying" not in shown


def test_a_best_checkpoint_that_is_outdone_meanwhile(run, copy, monkeypatch):
    get, pending = FolderStore.get, [True]

    def overtaken(store, names, *rest):
        if store.root == run and pending and pending.pop():
            manifest = read_manifest(folder_for(run, 8))
            get(store, [name for name in names if "step-00000003" not in name], *rest)
            force_setattr(manifest.meta.best, "step", 8)
            write_manifest(manifest)
            remove_checkpoint(folder_for(run, 3))
        else:
            get(store, names, *rest)

    monkeypatch.setattr(FolderStore, "get", overtaken)
    assert moved("pull", run, copy, "--at", "best")["copied"] == [8]


def test_a_listed_name_cannot_lead_out_of_the_copy(run, tmp_path, monkeypatch):
    """A bucket's keys may hold anything."""
    (tmp_path / "outside.txt").write_text("not the run's")
    files, stat = FolderStore.files, Stat(13, 0)
    odd = {"../outside.txt": stat, f"{tmp_path}/outside.txt": stat}
    monkeypatch.setattr(FolderStore, "files", lambda s: files(s) | (odd if s.root == run else {}))
    copy = tmp_path / "elsewhere/copy"
    moved("pull", run, copy)
    assert os.listdir(copy.parent) == ["copy"] and tree(copy) == tree(run)
