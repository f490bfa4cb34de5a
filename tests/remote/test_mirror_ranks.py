"""Ranks with a mirror, and no file system in common."""

import os
import shutil
import signal

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import steadyrun as sr
from steadyrun._store import FolderStore
from steadyrun.checkpoint._mirror import _background
from tests.remote.runs import record, sound_steps
from tests.support.processes import run_ranks, start_ranks


def job(
    folders, mirror=None, *, sharded=False, stop_at=None, rollback=False, fails=None, crash_at=None
):
    """The best weights as read in the block, and the last as read after it."""
    rank = int(os.environ.get("RANK", 0))
    if fails:
        _background._PATIENCE, write = 0.1, FolderStore.write
        FolderStore.write = lambda s, name, *a: os.stat("") if fails in name else write(s, name, *a)
    with sr.Run(folders[rank], save_every=2, best="min:score", mirror=mirror) as run:
        model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 6))
        if sharded:
            fully_shard(model)
        run.track(model=model, opt=(opt := torch.optim.SGD(model.parameters(), 0.1, 0.9)))
        for batches in run.steps(DataLoader(torch.randn(60, 4), 2), epochs=2, microbatches=6):
            for x, scale in sr.accumulate(batches, model):
                (model(x).square().mean() * scale).backward()
            opt.step()
            opt.zero_grad()
            run.log(score=abs(run.step - 3) + 10 * (run.step < 3))
            if rollback and run.step == 9:
                run.rollback(steps=3)
            if (rank, run.step) == (1, crash_at):
                raise KeyError("the cause")
            if run.step == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)
        best = sr.load_weights(run.dir, at="best")
        if sharded:
            run.request_save()
        elif sr.dist.is_initialized():
            torch.distributed.destroy_process_group()
    return [{k: v.tolist() for k, v in one.items()} for one in (best, sr.load_weights(run.dir))]


def codes(ranks):
    return [rank.wait() for rank in ranks], "\n".join(rank.output for rank in ranks)


def writers(folder):
    return {path.name.split("-")[1][:5] for path in folder.glob("checkpoints/*/gen*")}


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_two_ranks_with_their_own_folders_go_on_as_three(s3, tmp_path, sharded):
    expected = job([tmp_path / "whole"], rollback=True)
    first = [tmp_path / "a0", tmp_path / "a1"]
    exits, output = codes(start_ranks(2, job, first, s3, sharded=sharded, stop_at=7))
    assert exits == [75, 75], output
    assert [writers(folder) for folder in first] == [{"rank0"}, {"rank1"}]
    assert [len(list(folder.glob("checkpoints/*"))) for folder in first] == [3, 3]
    for folder in first:
        shutil.rmtree(folder)

    second = [tmp_path / "b0", tmp_path / "b1", tmp_path / "b1"]
    assert run_ranks(3, job, second, s3, sharded=sharded, rollback=True) == [expected] * 3
    assert [attempt["from_step"] for attempt in record(second[0])["attempts"]][:2] == [0, 7]
    assert not list(tmp_path.glob("b?/checkpoints/*/.*"))
    assert sr.read_metrics(second[0]) == sr.read_metrics(tmp_path / "whole")
    assert {k: v.tolist() for k, v in sr.load_weights(s3).items()} == expected[1]


@pytest.mark.parametrize("is_replaced", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_what_one_rank_could_not_upload_fails_all_and_goes_up_next_time(tmp_path, is_replaced):
    folders, mirror = [tmp_path / "a0", tmp_path / "a1"], tmp_path / "mirror"
    exits, output = codes(start_ranks(2, job, folders, mirror, stop_at=5, fails="05/gen0-rank1"))
    assert exits == [1, 1] and output.count("SaveError: The last upload failed") == 2, output
    assert 5 not in sound_steps(mirror)
    if is_replaced:  # so step 5 is lost, and the same one is saved again
        shutil.rmtree(folders[1])
        exits, output = codes(start_ranks(2, job, folders, mirror, stop_at=5))
        assert exits == [75, 75] and "did not reach the mirror" in output, output
    assert run_ranks(2, job, folders, mirror) == [job([tmp_path / "whole"])] * 2
    assert record(folders[0])["attempts"][-1]["from_step"] == 5
    assert sound_steps(mirror) == [3, 8, 10]


def with_a_disk_of_its_own(root):
    disk, begin = root / f"disk-{os.environ['RANK']}", FolderStore.__init__
    FolderStore.__init__ = lambda store, address: begin(store, str(disk))
    job([root / "a"] * 2, root / "mirror")


def test_a_mirror_that_is_another_folder_on_each_machine_is_refused(tmp_path):
    exits, output = codes(start_ranks(2, with_a_disk_of_its_own, tmp_path))
    assert exits == [1, 1] and "not the same folder for rank 0 and rank 1" in output, output


@pytest.mark.slow
def test_a_rank_that_fails_leaves_its_files_and_its_error_in_the_mirror(tmp_path):
    folders, mirror = [tmp_path / "a0", tmp_path / "a1"], tmp_path / "mirror"
    exits, output = codes(start_ranks(2, job, folders, mirror, crash_at=5))
    assert exits == [1, 1] and output.count("The first to fail") == 1, output
    error = record(mirror)["attempts"][-1]["error"]
    assert (error["rank"], error["type"], record(mirror)["checkpoint"]) == (1, "KeyError", 4)
