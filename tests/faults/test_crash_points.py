"""A fault at every file-system operation. The rerun must end with the uninterrupted run's bits."""

import os
import shutil
import stat
from types import SimpleNamespace

import pytest

from steadyrun import paths
from steadyrun._format._layout import checkpoint_folders
from steadyrun.checkpoint import _checkpoints, _export, _recovery
from tests.faults import scenarios as s
from tests.faults import trials
from tests.faults.power import Disk
from tests.support import processes

RUNS = [s.FirstStart, s.Save, s.Prune, s.Resume, s.Score, s.Fallback, s.Fork]
OTHERS = [s.Export, s.ExportOverShards, s.ExportShardsOverOneFile, s.ExportShardsOverShards]
OTHERS += [s.Replace]
CASES = [(each, fault) for each in RUNS + OTHERS for fault in ("enospc", "eio", "power_cut")]
# A cut that loses nothing leaves what a kill does, so only two are really killed as well.
CASES += [(s.Save, "kill"), (s.ExportOverShards, "kill"), (s.Misread, "power_cut")]
CASES += [(s.Pull, "power_cut")]  # tests/remote has its other faults
CASES += [(each, "kill_then_power_cut") for each in (s.FirstStart, s.Save)]
QUICK = [(s.Save, "power_cut"), (s.ExportOverShards, "power_cut")]


@pytest.mark.parametrize(
    ("scenario", "fault"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in CASES],
)
def test_a_fault_at_every_operation(tmp_path, scenario, fault):
    count, failure = processes.start(trials.run, scenario, fault, tmp_path).result
    assert not failure, failure
    print(count, "trials")
    assert count >= (10 if scenario in RUNS else 3)


def _skip_sync(is_skipped):
    def fsync(descriptor, sync):
        if not is_skipped(os.readlink(f"/proc/self/fd/{descriptor}"), os.fstat(descriptor)):
            sync(descriptor)

    intercept = trials.intercept

    def intercept_fewer(*args):
        intercept(*args)
        os.fsync = lambda descriptor, sync=os.fsync: fsync(descriptor, sync)

    trials.intercept = intercept_fewer


def tensors_are_not_synced():
    _skip_sync(lambda path, _: path.endswith(".safetensors"))


def the_manifest_is_not_synced():
    _skip_sync(lambda path, _: ".manifest.json." in path)


def metrics_are_not_synced():
    _skip_sync(lambda path, _: path.endswith("metrics.jsonl"))


def a_checkpoints_folder_is_not_synced():
    _skip_sync(lambda path, info: "step-" in path and stat.S_ISDIR(info.st_mode))


def its_parent_is_not_synced():
    _skip_sync(lambda path, _: path.endswith("checkpoints"))


def a_resume_does_not_sync_what_it_finds():
    _recovery.paths = SimpleNamespace(sync_dir=lambda folder: None)


def old_checkpoints_go_before_the_commit():
    commit = _checkpoints.commit

    def delete_first(folder, *args, **options):
        for old in checkpoint_folders(folder.parents[1]).values():
            shutil.rmtree(old)
        commit(folder, *args, **options)

    _checkpoints.commit = delete_first


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sabotage", "scenario", "fault"),
    [
        (tensors_are_not_synced, s.Save, "power_cut"),
        (the_manifest_is_not_synced, s.Save, "power_cut"),
        (metrics_are_not_synced, s.Prune, "power_cut"),
        (a_checkpoints_folder_is_not_synced, s.Save, "power_cut"),
        (its_parent_is_not_synced, s.Save, "power_cut"),
        (a_resume_does_not_sync_what_it_finds, s.Save, "kill_then_power_cut"),
        (old_checkpoints_go_before_the_commit, s.Save, "kill"),
        (old_checkpoints_go_before_the_commit, s.Save, "enospc"),
    ],
)
def test_the_harness_bites(tmp_path, sabotage, scenario, fault):
    _, failure = processes.start(trials.run, scenario, fault, tmp_path, sabotage).result
    losses = ("none is intact", "was safe", "metrics.jsonl is missing or damaged")
    assert failure and any(loss in failure for loss in losses), failure


def test_a_cut_loses_or_tears_all_that_was_not_synced_and_nothing_else(tmp_path):
    def possible():
        disk.look()
        return {tuple(sorted(tree.items())) for tree in disk.after_a_cut()}

    disk = Disk(tmp_path)
    (tmp_path / "a").write_bytes(b"1234")
    assert possible() == {(), *((("a", data),) for data in (b"", b"12", b"\0\00034", b"1234"))}
    disk.sync(tmp_path / "a")
    assert possible() == {(), (("a", b"1234"),)}
    disk.sync(tmp_path)
    assert possible() == {(("a", b"1234"),)}
    (tmp_path / "a").rename(tmp_path / "b")
    assert possible() == {(("a", b"1234"),), (("b", b"1234"),)}


def test_an_export_spares_the_scratch_folder_of_one_that_is_under_way(tmp_path):
    export = s.Export(tmp_path)
    export.prepare()
    with _export._stage_in(export.target) as stage:
        export.act()
        assert stage.exists()


def test_an_atomic_write_syncs_the_folders_that_it_makes(tmp_path, monkeypatch):
    def fsync(descriptor):
        disk.look()
        if (path := os.readlink(f"/proc/self/fd/{descriptor}")).startswith(str(tmp_path)):
            disk.sync(path)

    disk = Disk(tmp_path)
    monkeypatch.setattr(os, "fsync", fsync)
    paths.atomic_write(tmp_path / "a/b/c", "text")
    assert all(tree == {"a": {"b": {"c": b"text"}}} for tree in disk.after_a_cut())
