"""Mishaps that users report of other tools, at the size at which they report them."""

import gc
import os
import signal
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import steadyrun as sr
from tests.run.training import At, Crash, column, crash, record, saved_steps, train
from tests.support import processes
from tests.support.bits import outcome


def test_100_samples_killed_after_batch_7_of_the_second_epoch(tmp_path):
    processes.start(note_ids, tmp_path / "a").wait()
    assert processes.start(note_ids, tmp_path / "b", kill_at=18).wait() == -signal.SIGKILL
    assert saved_steps(tmp_path / "b") == [17]
    processes.start(note_ids, tmp_path / "b").wait()
    straight, joined = ((tmp_path / name / "ids").read_text().split() for name in "ab")
    assert joined == straight and sorted(map(int, joined[100:200])) == list(range(100))


def note_ids(folder, kill_at=None):
    with sr.Run(folder, save_every=17) as run:
        for ids in run.steps(DataLoader(range(100), 10, shuffle=True), epochs=3):
            if run.step == kill_at:
                processes.wait_until(lambda: saved_steps(folder))
                signal.raise_signal(signal.SIGKILL)
            with open(folder / "ids", "a") as file:
                print(*ids.tolist(), file=file)


def test_48_steps_equal_20_and_28(tmp_path):
    options = {"loop": {"steps": 48}, "save_every": 20}
    train(tmp_path / "a", **options)
    crash(train, tmp_path / "b", 21, **options)
    train(tmp_path / "b", **options)
    assert record(tmp_path / "b")["attempts"][-1]["from_step"] == 20
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def average(folder, hook=lambda run: None):
    with sr.Run(folder, save_every=100) as run:
        model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
        opt = torch.optim.SGD(model.parameters(), lr=0.01)
        ema = sr.optim.EMA(model, warmup=True)
        run.track(model=model, opt=opt, ema=ema)
        for _ in run.steps(steps=101):
            (model(torch.randn(4, 3)) - 1).square().mean().backward()
            opt.step()
            opt.zero_grad()
            ema.update()
            with ema.applied():
                hook(run)
    return ema.updates


@pytest.mark.parametrize(
    ("hook", "error"), [(At(101), Crash), (At(100, signal.SIGTERM), sr.Stopped)]
)
def test_an_ema_that_warms_up_is_cut_short_while_applied_and_resumes_at_100(tmp_path, hook, error):
    with pytest.raises(error):
        average(tmp_path / "b", hook)
    assert saved_steps(tmp_path / "b") == [100]
    assert average(tmp_path / "b") == average(tmp_path / "a") == 101
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def warm_up(folder, accumulate):
    """Stops half-way through the warm-up on its first attempt."""
    with sr.Run(folder) as run:
        model = nn.parallel.DistributedDataParallel(nn.Linear(3, 1))
        opt = torch.optim.SGD(model.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda done: min(1, (done + 1) / 100))
        run.track(model=model, opt=opt, schedule=schedule)
        loader = DataLoader(torch.ones(50, 3), 2)
        for group in run.steps(loader, steps=110, accumulate=accumulate):
            for x, scale in sr.accumulate(group, model):
                (model(x).square().mean() * scale).backward()
            opt.step()
            opt.zero_grad()
            run.log(lr=sr.optim.get_lr(opt))
            schedule.step()
            At(50, signal.SIGTERM)(run)


def warm_up_and_resume(*args):
    with pytest.raises(sr.Stopped):
        warm_up(*args)
    warm_up(*args)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("accumulate", [1, 4])
def test_100_warm_up_steps_are_100_updates_across_a_resume(tmp_path, ranks, accumulate):
    torchrun = {"TORCHELASTIC_RUN_ID": "test"}  # so that one rank gets a group too
    processes.run_ranks(ranks, warm_up_and_resume, tmp_path, accumulate, env=torchrun)
    assert column(tmp_path, "lr") == [0.01 * min(1, step / 100) for step in range(1, 111)]


def claim(root, name):
    """Start when told, and stay alive until all have tried."""
    processes.wait_until((root.parent / "go").exists, interval=0.05)
    folder = root / name if name else sr.paths.new_version(root)
    tried = root.parent / f"tried-{os.getpid()}"
    try:
        with sr.Run(folder) as run:
            for _ in run.steps(steps=1):
                run.log(pid=os.getpid())
                tried.touch()
                processes.wait_until((root.parent / "end").exists, interval=0.05)
    except sr.errors.LockedError:
        tried.touch()
        return None
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("name", "winners"), [(None, 32), ("same", 1)])
def test_32_runs_start_at_once_under_one_root(tmp_path, name, winners):
    children = [processes.start(claim, tmp_path / "runs", name) for _ in range(32)]
    (tmp_path / "go").touch()
    processes.wait_until(
        lambda: len(list(tmp_path.glob("tried-*"))) == 32 or any(c.exit_code for c in children)
    )
    (tmp_path / "end").touch()
    folders = processes.results(children)
    won = {folder: child.pid for folder, child in zip(folders, children, strict=True) if folder}
    assert len(won) == winners == 32 - folders.count(None)
    assert set((tmp_path / "runs").iterdir()) == set(won)
    for folder, pid in won.items():
        assert column(folder, "pid") == [pid] and len(record(folder)["attempts"]) == 1


def start_late(root):
    time.sleep(2 * sr.dist.get_rank())
    name = time.strftime("%H-%M-%S")
    with sr.Run(root / name, {"name": name}) as run:
        list(run.steps(steps=1))
    return name, run.dir


@pytest.mark.slow
def test_ranks_that_start_two_seconds_apart_share_a_folder_named_by_the_time(tmp_path):
    (name, folder), (later, second_folder) = processes.run_ranks(2, start_late, tmp_path)
    assert name != later and [folder] == [second_folder] == list(tmp_path.iterdir())
    assert sr.config.load(folder / "config.yaml") == {"name": name}


def two_runs_with_workers(root):
    gc.disable()  # so that what the first run leaves is collected in the second one's worker
    for name in "ab":
        with sr.Run(root / name) as run:
            loader = DataLoader(range(8), 2, num_workers=1, worker_init_fn=lambda _: gc.collect())
            list(run.steps(loader, epochs=1))
    return run.step


def test_a_worker_inherits_no_dead_process_group_from_an_earlier_run(tmp_path):
    assert processes.run_ranks(2, two_runs_with_workers, tmp_path) == [2, 2]
