"""Promise 3: when checkpoints are taken, which stay, and what a bad disk can cost."""

import errno
import math
import os
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch

import steadyrun as sr
from steadyrun._tensors import _staging
from steadyrun.checkpoint import _checkpoints
from steadyrun.errors import DamagedCheckpointError, SaveError
from tests.run.training import Crash, crash, record, saved_steps, train
from tests.support import processes
from tests.support.bits import contents, flip_bit, outcome


def count(folder, steps, each=lambda run: None, **options):
    """A run whose model's one weight is its step."""
    with sr.Run(folder, **options) as run:
        model = torch.nn.Linear(1, 1, bias=False)
        run.track(model=model)
        for step in run.steps(steps=steps):
            model.weight.data.fill_(step)
            each(run)


def step_of(folder, at):
    return sr.load_weights(folder, at=at)["weight"].item()


def tensor_file(folder, step):
    return next((folder / f"checkpoints/step-{step:08d}").glob("*.safetensors"))


@pytest.mark.parametrize(
    ("save_every", "expected"),
    [
        (3, [3, 6, 7]),
        (3.0, [3, 6, 7]),
        ("1h", [7]),
        ("0s", [1, 2, 3, 4, 5, 6, 7]),
        (sr.schedule.FrequencyScheduler(5, iters=[2]), [2, 5, 7]),
    ],
)
def test_when_checkpoints_are_due(tmp_path, save_every, expected):
    count(tmp_path, 7, save_every=save_every, keep=9)
    assert saved_steps(tmp_path) == expected


def test_requested_and_kept_checkpoints_outlive_a_resume(tmp_path):
    def ask(run):
        if run.step in (2, 4):
            run.request_save(keep=run.step == 2)

    count(tmp_path, 5, ask)
    assert saved_steps(tmp_path) == [2, 4, 5]
    with sr.Run(tmp_path) as run:
        run.track(model=torch.nn.Linear(1, 1, bias=False))
        list(run.steps(steps=6))
        run.request_save(keep=True)
    count(tmp_path, 9, save_every=1, keep=1)
    assert saved_steps(tmp_path) == [2, 5, 6, 9]  # 5 was a finished result


@pytest.mark.parametrize(
    ("best", "scores", "expected"),
    [
        ("max:score", [1, 9, 3, 4, 5, 6], 2),
        ("min:score", [3, 2, 5, 1, 5, 6], 4),
        ("max:score", [0.5, 1.0, 0, 0, 1.0, 1.0], 2),
        ("max:score", [math.nan, -math.inf, math.nan, math.nan, math.nan, math.nan], 2),
    ],
)
def test_best_and_last_survive_pruning_and_a_resume(tmp_path, best, scores, expected):
    for steps in (3, 6):
        count(tmp_path, steps, lambda r: r.log(score=scores[r.step - 1]), best=best, keep=1)
    assert saved_steps(tmp_path) == sorted([expected, 3, 6])  # 3 was a finished result
    assert (step_of(tmp_path, "best"), step_of(tmp_path, "last")) == (expected, 6)
    assert record(tmp_path)["best"]["step"] == expected


def test_a_misspelt_best_key_is_an_error_that_loses_nothing(tmp_path, capsys):
    with pytest.raises(ValueError, match=r"never logged 'val_ac'.*Did you mean 'val_acc'"):
        count(tmp_path, 3, lambda run: run.log(val_acc=1), best="max:val_ac")
    assert "has not been logged so far. Did you mean 'val_acc'" in capsys.readouterr().err
    assert step_of(tmp_path, "last") == 3


@pytest.fixture
def disk(monkeypatch):
    """Calls `disk.before_sync()` ahead of each tensor file's fsync."""

    class Disk:
        def before_sync(self):
            pass

        def fail(self, number, times=math.inf):
            left = [times]

            def fail_if_due():
                left[0] -= 1
                if left[0] >= 0:
                    raise OSError(number, os.strerror(number))

            self.before_sync = fail_if_due

    def fsync(descriptor, real=os.fsync):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".safetensors"):
            disk.before_sync()
        real(descriptor)

    disk = Disk()
    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(_checkpoints, "_RETRY_AFTER", (0, 0))
    return disk


def test_the_loop_goes_on_and_the_checkpoint_holds_the_state_at_its_step(tmp_path, monkeypatch):
    moved_on, real_commit = threading.Event(), _checkpoints.commit

    def slow_commit(*args, **options):
        assert moved_on.wait(60)
        real_commit(*args, **options)

    def hook(run):
        if run.step == 3:
            assert saved_steps(run.dir) == []
            moved_on.set()
            processes.wait_until(lambda: saved_steps(run.dir) == [2])  # with no help from the loop
            raise Crash

    train(tmp_path / "a", loop={"steps": 2})
    monkeypatch.setattr(_checkpoints, "commit", slow_commit)
    with pytest.raises(Crash):
        train(tmp_path / "b", hook=hook, save_every=2)
    for name in ("model", "opt"):
        assert outcome(tmp_path / "b")[name] == outcome(tmp_path / "a")[name]


def test_the_staging_buffer_is_reused(tmp_path, monkeypatch):
    sizes, allocate = [], _staging._allocate
    monkeypatch.setattr(_staging, "_allocate", lambda size: sizes.append(size) or allocate(size))
    train(tmp_path)
    assert len(sizes) == 1


def test_without_room_for_a_copy_the_save_blocks(tmp_path, monkeypatch, capsys, uninterrupted):
    monkeypatch.setattr(_staging, "available_memory", lambda: 100)
    newest = []
    train(tmp_path, hook=lambda run: newest.extend(saved_steps(tmp_path)[-1:]))
    assert newest == list(range(1, 12))
    assert capsys.readouterr().err.count("no room for a second copy") == 1
    assert outcome(tmp_path) == uninterrupted


@pytest.mark.parametrize(
    ("line", "folder", "limit", "stat"),
    [
        ("0::/job/step", "job", "memory.max", "anon 300\nfile 500\nshmem 100"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss 400"),
    ],
)
def test_a_jobs_memory_limit_counts(tmp_path, line, folder, limit, stat):
    files = {"proc/meminfo": "MemAvailable: 9 kB", "proc/self/cgroup": line}
    files |= {f"sys/fs/cgroup/{folder}/{n}": t for n, t in ((limit, "1000"), ("memory.stat", stat))}
    for name, text in files.items():
        sr.paths.ensure_parent(tmp_path / name).write_text(text)
    assert _staging.available_memory(tmp_path) == 600


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT, errno.EIO])
def test_a_passing_fault_is_retried_and_reported(tmp_path, disk, capsys, number):
    disk.fail(number, times=1)
    count(tmp_path, 3, save_every=1, keep=9)
    assert saved_steps(tmp_path) == [1, 2, 3]
    assert f"step-00000001: {os.strerror(number)}" in capsys.readouterr().err


def test_two_failed_saves_cost_only_themselves(tmp_path, disk):
    disk.fail(errno.ENOSPC, times=6)
    count(tmp_path, 4, save_every=1, keep=9)
    assert saved_steps(tmp_path) == [3, 4]


@pytest.mark.parametrize(("steps", "message"), [(99, "3 saves in a row"), (3, "The last save")])
def test_a_lasting_fault_fails_the_run_and_harms_nothing(tmp_path, disk, steps, message):
    count(tmp_path, 2, save_every=1, keep=1)
    before = contents(tmp_path / "checkpoints")
    disk.fail(errno.ENOSPC)
    with pytest.raises(SaveError, match=f"{message}.*{tmp_path}.*No space left") as caught:
        count(tmp_path, steps, save_every=1, keep=1)
    assert caught.value.errno == errno.ENOSPC
    assert contents(tmp_path / "checkpoints") == before
    assert len(list((tmp_path / "checkpoints").iterdir())) == 1
    assert record(tmp_path)["status"] == "failed"
    assert record(tmp_path)["attempts"][-1]["to_step"] <= 6


def test_nothing_is_staged_in_the_systems_temp_folder(tmp_path, monkeypatch):
    renames, replace = [], os.replace
    monkeypatch.setattr(os, "replace", lambda a, b: renames.append((a, b)) or replace(a, b))
    count(tmp_path, 1)
    assert any(Path(target).name == "manifest.json" for _, target in renames)
    assert all(Path(source).parent == Path(target).parent for source, target in renames)


DAMAGE = {
    "flipped": flip_bit,
    "truncated": lambda file: os.truncate(file, file.stat().st_size // 2),
    "extended": lambda file: file.write_bytes(file.read_bytes() + b" "),
    "deleted": os.unlink,
    "manifest flipped": lambda file: flip_bit(file.with_name("manifest.json"), 100),
    "manifest deleted": lambda file: file.with_name("manifest.json").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_is_named_passed_over_and_set_aside(
    tmp_path, damage, capsys, uninterrupted
):
    crash(train, tmp_path, 7, keep=3)
    damage(tensor_file(tmp_path, 6))
    train(tmp_path)
    assert "step-00000006 is damaged" in capsys.readouterr().err
    assert record(tmp_path)["attempts"][-1]["from_step"] == 5
    assert (tmp_path / "checkpoints/damaged-step-00000006").is_dir()
    assert outcome(tmp_path) == uninterrupted


@pytest.mark.parametrize("damage", [*DAMAGE.values(), lambda file: shutil.rmtree(file.parent)])
def test_a_run_never_starts_over_silently(tmp_path, damage):
    crash(train, tmp_path, 7)
    for step in (5, 6):
        damage(tensor_file(tmp_path, step))
    before = contents(tmp_path / "checkpoints")
    for _ in range(2):
        with pytest.raises(DamagedCheckpointError, match=r"none is intact:\n.*step-00000006"):
            train(tmp_path)
    assert contents(tmp_path / "checkpoints") == before


def test_debris_is_replaced(tmp_path, uninterrupted):
    crash(train, tmp_path, 3)
    sr.paths.write_lines(tmp_path / "checkpoints/step-00000012/half.safetensors", ["half"])
    train(tmp_path)
    assert not list(tmp_path.rglob("half*"))
    assert outcome(tmp_path) == uninterrupted


def test_a_checkpoint_stands_alone_and_a_run_can_move(tmp_path, uninterrupted):
    crash(train, tmp_path / "old", 6)
    shutil.copytree(tmp_path / "old/checkpoints/step-00000005", tmp_path / "copy")
    (tmp_path / "old").rename(tmp_path / "new")
    train(tmp_path / "new")
    train(tmp_path / "fork", fork_from=tmp_path / "copy")
    assert outcome(tmp_path / "new") == uninterrupted
    assert outcome(tmp_path / "fork")["model"] == uninterrupted["model"]


def mostly_frozen(folder, steps, each=lambda run, model: None, **options):
    with sr.Run(folder, save_every=1, **options) as run:
        model = torch.nn.Sequential(torch.nn.Linear(200, 200), torch.nn.Linear(1, 1))
        model[0].requires_grad_(False)
        run.track(model=model)
        for step in run.steps(steps=steps):
            model[1].weight.data.fill_(step)
            each(run, model)


def inodes(folder, step):
    return {file.stat().st_ino for file in tensor_file(folder, step).parent.glob("*.safetensors")}


def test_frozen_tensors_are_linked_but_never_between_neighbours(tmp_path):
    mostly_frozen(tmp_path, 6, keep=6)
    files = {file.stat().st_ino: file.stat().st_size for file in tmp_path.rglob("*.safetensors")}
    assert sum(files.values()) < 2.1 * 200 * 200 * 4
    assert not any(inodes(tmp_path, step) & inodes(tmp_path, step + 1) for step in range(1, 6))


def test_a_write_through_data_and_rot_in_a_linked_file_are_both_noticed(tmp_path):
    def meddle(run, model):
        if run.step == 3:
            processes.wait_until(lambda: 2 in saved_steps(tmp_path))
            flip_bit(
                max(tensor_file(tmp_path, 1).parent.glob("*.safetensors"), key=os.path.getsize)
            )
        if run.step == 4:
            model[0].weight.data.zero_()

    mostly_frozen(tmp_path, 5, meddle, keep=8)
    assert sr.load_weights(tmp_path, at=3)["0.weight"].any()
    assert not sr.load_weights(tmp_path, at=4)["0.weight"].any()


def test_when_the_best_cannot_be_saved_the_next_best_is(tmp_path, disk):
    def score(run):
        run._entered.checkpoints.wait()
        disk.fail(errno.ENOSPC, times=3 * (run.step == 3))
        run.log(score=[1, 2, 9, 8, 7, 3][run.step - 1])

    count(tmp_path, 6, score, best="max:score")
    assert step_of(tmp_path, "best") == 4


def test_the_best_can_be_loaded_in_the_very_next_step(tmp_path, disk):
    def score(run):
        assert run.step == 1 or step_of(tmp_path, "best") == run.step - 1
        run.log(score=run.step)

    disk.before_sync = lambda: time.sleep(0.05)
    count(tmp_path, 3, score, best="max:score")


def test_a_rerun_without_a_step_prunes_nothing(tmp_path):
    count(tmp_path, 4, save_every=1, keep=9)
    count(tmp_path, 4)
    assert saved_steps(tmp_path) == [1, 2, 3, 4]


def test_a_save_requested_after_the_loop_holds_the_state_by_then(tmp_path):
    with sr.Run(tmp_path) as run:
        run.track(model=(model := torch.nn.Linear(1, 1, bias=False)))
        list(run.steps([1, 2]))
        model.weight.data.fill_(7)
        run.request_save()
    assert (saved_steps(tmp_path), step_of(tmp_path, "last")) == ([2], 7)
