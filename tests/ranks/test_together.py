"""Ranks save, stop and fail together, and none of it hangs."""

import errno
import os
import random
import re
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import steadyrun as sr
from steadyrun.checkpoint import _checkpoints
from steadyrun.dist import _team
from tests.ranks import jobs
from tests.run.training import At, NoisyStream, column, record, saved_steps
from tests.support.bits import flip_bit
from tests.support.processes import results, run_ranks, start_ranks, wait_until


def on_rank(rank, hook, run):
    if sr.dist.get_rank() == rank:
        hook(run)


def loop(folder, body, steps=8, config=None, **options):
    """Returns the last step that this rank began."""
    with sr.Run(folder, config, **options) as run:
        for _ in run.steps(steps=steps):
            body(run)
    return run.step


def signalled(root, most_direct_ranks):
    """One rank is signalled, in many runs, while the ranks drift against each other."""
    _team._MOST_DIRECT_RANKS = most_direct_ranks
    reached = []
    for trial in range(12):

        def body(run, trial=trial):
            time.sleep(random.random() / 500)
            on_rank(trial % 3, At(1 + trial % 5, signal.SIGUSR1), run)
            reached[-1] = run.step

        reached.append(0)
        with pytest.raises(sr.Stopped):
            loop(root / str(trial), body, 99)
    return reached


@pytest.mark.parametrize("most_direct_ranks", [3, 2], ids=["a small job", "as in a large job"])
def test_a_signal_to_one_rank_stops_all_at_one_step(tmp_path, most_direct_ranks):
    first, *others = run_ranks(3, signalled, tmp_path, most_direct_ranks)
    assert others == [first, first]
    for trial, step in enumerate(first):
        assert 0 <= step - (1 + trial % 5) <= 1
        assert saved_steps(tmp_path / str(trial)) == [step]


def test_signals_at_random_times_end_exactly(tmp_path):
    for rank, number in ((1, signal.SIGTERM), (0, signal.SIGUSR1)):
        before = saved_steps(tmp_path / "b")
        children = start_ranks(2, jobs.train, tmp_path / "b", steps=10**6, save_every=7)
        wait_until(lambda: set(saved_steps(tmp_path / "b")) - set(before))  # noqa: B023
        children[rank].signal(number)
        assert [child.wait() for child in children] == [75, 75]
    steps = saved_steps(tmp_path / "b")[-1] + 3
    straight = run_ranks(2, jobs.train, tmp_path / "a", steps=steps, save_every="1h")
    assert run_ranks(2, jobs.train, tmp_path / "b", steps=steps) == straight


def wishes(root):
    def ask(run):
        if run.step == 2:
            run.request_save(keep=True)
        if run.step == 5:
            run.finish()

    some, everyone = loop(root / "some", partial(on_rank, 1, ask)), loop(root / "all", ask)
    with pytest.raises(sr.Stopped):
        loop(root / "limit", lambda run: None, time_limit=0)
    loop(root / "timed", lambda run: None, save_every="0s", keep=9)
    return some, everyone


def test_wishes_of_some_ranks_act_on_all(tmp_path):
    (some, everyone), other = run_ranks(2, wishes, tmp_path)
    assert other == (some, everyone) == (6, 5)
    assert saved_steps(tmp_path / "all") == [2, 5]
    assert saved_steps(tmp_path / "some") in ([2, some], [3, some])
    assert saved_steps(tmp_path / "limit") in ([1], [2])
    assert len(saved_steps(tmp_path / "timed")) >= 4


def metrics(folder):
    with sr.Run(folder, best="max:score") as run:
        rank, weight = sr.dist.get_rank(), torch.zeros(())
        run.track(weight=weight)
        for step in run.steps(steps=6):
            weight.fill_(step)
            run.log(rank=rank, lr=0.1, **({"some": rank} if rank else {}))
            if run.every(2) and rank == 0:
                run.log(score={2: 1, 4: 9, 6: 3}[step])
        if rank == 2:
            run.log(test=7)


def test_metrics_are_averaged_over_those_who_logged_them(tmp_path):
    run_ranks(3, metrics, tmp_path)
    rows = sr.read_metrics(tmp_path)
    assert rows[0] == {"step": 1, "rank": 1, "lr": 0.1, "some": 1.5}
    assert rows[-1] == rows[0] | {"step": 6, "score": 3, "test": 7}
    assert sr.checkpoint.load(sr.checkpoint.find(tmp_path, "best"))["weight"] == 4


def log_score(run):
    run.log(score=run.step)


def test_a_best_key_that_other_ranks_cannot_foresee_is_a_clear_error(tmp_path):
    children = start_ranks(2, loop, tmp_path, partial(on_rank, 0, log_score), best="max:score")
    assert all(child.wait() == 1 for child in children)
    assert "Only some ranks logged the `best` key" in children[0].output


def uneven(folder, **options):
    loader = partial(DataLoader, NoisyStream([10, 7][sr.dist.get_rank()]))
    return [batch[0][0] for batch in jobs.ids(folder, loader, loop={"epochs": 2}, **options)]


def test_streams_of_unequal_length_end_together(tmp_path):
    before = run_ranks(2, uneven, tmp_path, stop_at=3)
    children = start_ranks(2, uneven, tmp_path)
    for first, rest in zip(before, results(children), strict=True):
        assert first + rest == 2 * list(range(7))
    assert "ran out on 1 of 2 ranks" in children[0].output


@pytest.mark.parametrize("number", [None, signal.SIGKILL], ids=["raises", "is killed"])
def test_when_a_rank_fails_the_job_ends_and_the_first_error_is_recorded(tmp_path, number):
    children = start_ranks(
        2, jobs.train, tmp_path, hook=partial(on_rank, 1, At(3, number)), steps=9
    )
    assert all(child.wait(30) != 0 for child in children)
    error = record(tmp_path)["attempts"][0]["error"]
    assert record(tmp_path)["status"] == "failed"
    if number is None:
        assert (error["rank"], error["type"]) == (1, "Crash")
        assert "[rank 1] The first to fail" in children[1].output
        assert "first to fail" not in children[0].output


def with_a_full_disk_on_rank_1(folder, times):
    def fsync(descriptor, real=os.fsync):
        nonlocal times
        if sr.dist.get_rank() == 1 and (times := times - 1) >= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    os.fsync, _checkpoints._RETRY_AFTER = fsync, (0, 0)
    jobs.train(folder, keep=9, steps=9)


def test_one_ranks_write_error_is_acted_on_by_all(tmp_path):
    run_ranks(2, with_a_full_disk_on_rank_1, tmp_path / "passing", 4)
    assert saved_steps(tmp_path / "passing") == list(range(2, 10))
    children = start_ranks(2, with_a_full_disk_on_rank_1, tmp_path / "lasting", 999)
    for child in children:
        assert child.wait() == 1 and "3 saves in a row failed" in child.output
    assert not list((tmp_path / "lasting/checkpoints").iterdir())


def test_one_ranks_damaged_file_sends_all_to_the_same_checkpoint(tmp_path):
    straight = run_ranks(2, jobs.train, tmp_path, "fsdp")
    flip_bit(next(tmp_path.glob("checkpoints/step-00000005/*-rank1-*")))
    children = start_ranks(2, jobs.train, tmp_path, "fsdp")
    assert results(children) == straight
    assert "step-00000005 is damaged" in children[0].output and "damaged" not in children[1].output


def with_stale_listings_on_the_second_node(folder, steps):
    sr.Run  # noqa: B018  imported before the file system begins to lie
    if sr.dist.get_rank() >= 2:
        exists, listdir = Path.exists, os.listdir
        Path.exists = lambda path, **options: folder not in path.parents and exists(path)
        os.listdir = lambda path=".": [] if str(folder) in str(path) else listdir(path)
    return loop(folder, lambda run: run.log(resumed=run.resumed), steps, save_every=1)


def test_ranks_learn_by_message_and_not_from_the_disk(tmp_path):
    for steps in (2, 4):
        assert run_ranks(4, with_stale_listings_on_the_second_node, tmp_path, steps) == 4 * [steps]
    assert column(tmp_path, "resumed") == [0, 0, 1, 1]


def named_by_time(root):
    name = f"run-{time.time_ns()}"
    with sr.Run(root / name, {"name": name, "local_rank": sr.dist.get_rank()}) as run:
        list(run.steps(steps=1))
    return run.dir


def test_one_rank_settles_the_folder_and_its_name_in_the_config(tmp_path):
    assert run_ranks(2, named_by_time, tmp_path) == 2 * list(tmp_path.iterdir())


def mistakes(root):
    rank = sr.dist.get_rank()
    with pytest.raises(sr.errors.UsageError, match="rank 0 and rank 1 differ: lr: 0 -> 1"):
        loop(root / "config", print, config={"lr": rank})
    own = partial(
        DataLoader, range(99), shuffle=True, generator=torch.Generator().manual_seed(rank)
    )
    with pytest.raises(sr.errors.UsageError, match="pass sharded=True"):
        jobs.ids(root / "order", own)
    (root / "stranger").mkdir(exist_ok=True)
    (root / "stranger/notes.txt").touch()
    with pytest.raises(sr.errors.FolderError, match="not a run"):
        loop(root / "stranger", print)
    return (root / "config").exists()


def test_mistakes_are_errors_on_every_rank(tmp_path):
    assert run_ranks(2, mistakes, tmp_path) == [False, False]


def draws(folder):
    with sr.Run(folder) as run:
        at_entry = torch.rand(()).item()
        return at_entry, [torch.rand(()).item() for _ in run.steps(steps=1)]


def test_ranks_draw_alike_before_the_loop_and_apart_inside_it(tmp_path):
    first, second = run_ranks(2, draws, tmp_path)
    assert first[0] == second[0] and first[1] != second[1]


def quick_steps(folder):
    loop(folder, lambda run: run.log(x=run.step), 10_000)


@pytest.mark.slow
def test_a_file_gets_plain_lines_from_one_rank(tmp_path):
    children = start_ranks(2, quick_steps, tmp_path)
    results(children)
    # In torch 2.9, gloo itself reports each connection.
    lines, others = (re.sub(r"\[Gloo\].*\n", "", child.output).splitlines() for child in children)
    assert 0 < len(lines) < 12 and all(map(str.isprintable, lines)) and not others
    assert column(tmp_path, "x") == list(range(1, 10_001))


def finished_by_one_rank(root):
    def body(run):
        if run.step == 3 and sr.dist.is_main_process():
            run.finish()
        if run.every(99, last=True):
            run.log(at_the_end=sr.dist.mean(run.step))

    def stopped_too(run):
        body(run)
        At(3, signal.SIGTERM)(run)

    with pytest.raises(sr.Stopped):
        loop(root / "b", stopped_too)
    return loop(root / "a", body), loop(root / "b", body), loop(root / "c", body, save_every=1)


def test_a_finish_on_one_rank_counts_exactly_one_step_later(tmp_path):
    assert run_ranks(2, finished_by_one_rank, tmp_path) == 2 * [(4, 4, 4)]
    assert [column(tmp_path / name, "at_the_end") for name in "abc"] == 3 * [[4]]


def track_a_zero_optimizer(folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    with sr.Run(folder) as run:
        parameters = torch.nn.Linear(2, 2).parameters()
        opt = ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, overlap_with_ddp=True)
        with pytest.raises(sr.errors.StateError) as caught:
            run.track(opt=opt)
    return str(caught.value)


def test_an_object_that_cannot_give_its_state_is_named(tmp_path):
    for message in run_ranks(2, track_a_zero_optimizer, tmp_path):
        assert "run.track(opt=...) got a ZeroRedundancyOptimizer with overlap_with_ddp" in message
