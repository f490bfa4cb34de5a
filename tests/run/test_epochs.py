"""`run.epochs` around `run.steps`."""

import math
import signal
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import steadyrun as sr
from steadyrun.errors import ChangeError, UsageError
from tests.run import spoilt
from tests.run.shapes import LOADERS, Fate, Phase, cut_off, killed, script
from tests.run.training import At, Crash, column, record, saved_steps
from tests.support import processes
from tests.support.bits import outcome


def result(folder):
    return outcome(folder), sr.load_weights(folder, at="best")["0.weight"].tolist()


@pytest.mark.parametrize("loader", ["shuffled", "own generator", "stream"])
@pytest.mark.parametrize("signal_number", [None, signal.SIGTERM])
def test_a_cut_at_every_place_ends_with_the_same_bits(tmp_path, loader, signal_number):
    phases, fate = [Phase(loader=loader)], Fate()
    expected = script(tmp_path / "whole", phases, fate)
    for place in fate.passed[1:-1]:
        cut_off(tmp_path / "cut", phases, place, signal_number)
    assert len(record(tmp_path / "cut")["attempts"]) == 10
    assert script(tmp_path / "cut", phases) == expected
    assert result(tmp_path / "cut") == result(tmp_path / "whole")


PHASES = st.builds(
    Phase,
    st.booleans(),
    st.integers(1, 3),
    st.sampled_from(["shuffled", "own generator", "stream"]),
    st.booleans(),
    st.sampled_from([None, None, "break", "finish", "inner break", "outer break"]),
)
CUTS = st.tuples(st.integers(1, 12), st.sampled_from([None, signal.SIGTERM]))


@settings(max_examples=20, phases=["generate"])  # shrinking would take minutes
@given(st.lists(PHASES, min_size=1, max_size=3), st.lists(CUTS, max_size=5), st.integers(1, 4))
def test_any_phases_cut_anywhere_end_as_if_left_alone(tmp_path_factory, phases, cuts, every):
    whole, cut = tmp_path_factory.mktemp("whole"), tmp_path_factory.mktemp("cut")
    expected = script(whole, phases, save_every="1h")
    for at, signal_number in cuts:
        cut_off(cut, phases, at, signal_number, save_every=every)
    assert script(cut, phases) == expected
    assert script(cut, phases) == expected  # and again, once it is finished
    assert result(cut) == result(whole)


def test_three_ranks_survive_kills_in_each_part_of_two_phases(tmp_path):
    phases = [Phase(loader="long"), Phase(loader="long", ending="outer break")]
    expected = processes.run_ranks(3, script, tmp_path / "whole", phases)
    for place in [("validation", 3), ("before pass", 6), ("backward", 9)]:
        ranks = processes.start_ranks(3, killed, tmp_path / "cut", phases, place)
        assert all(rank.wait() for rank in ranks)
    assert processes.run_ranks(3, script, tmp_path / "cut", phases) == expected
    assert result(tmp_path / "cut") == result(tmp_path / "whole")


def test_validation_belongs_to_the_last_step_and_counts_for_best(tmp_path):
    with sr.Run(tmp_path, save_every=1, keep=9, best="max:score") as run:
        run.track(state=(state := {"validated": 0}))
        for epoch in run.epochs(range(1, 4)):
            steps = run.steps(DataLoader(range(4), 2))
            assert len(steps) == 2
            for _ in steps:
                assert run.epoch == epoch
            assert run.step not in saved_steps(tmp_path)
            state["validated"] = epoch
            run.log(score=-abs(epoch - 2))
    assert sr.read_metrics(tmp_path) == [{"step": 2 * e, "score": -abs(e - 2)} for e in (1, 2, 3)]
    assert sr.checkpoint.load(sr.checkpoint.find(tmp_path, "best"))["state"] == {"validated": 2}
    assert record(tmp_path)["total_steps"] == 6


def test_epoch_means_are_exact_across_a_resume(tmp_path):
    values = [1e16, 0.1, -1e16, 0.2, 1 / 3]

    def job(crash_at=None):
        with sr.Run(tmp_path, save_every=1) as run:
            for _ in run.epochs(1):
                for index, value in run.enumerate(values, start=1):
                    if index == crash_at:
                        raise Crash
                    run.log(x=value, odd=math.inf if index == 1 else 0)
                return run.epoch_means()

    with pytest.raises(Crash):
        job(crash_at=3)
    assert job() == {"x": float(sum(map(Fraction, values))) / 5, "odd": math.inf}


def test_break_at_the_top_of_an_epoch_adds_no_step_and_is_not_repeated(tmp_path):
    def job():
        with sr.Run(tmp_path, save_every=1) as run:
            run.track(state=(state := {"epochs": 0}))
            for epoch in run.epochs(5):
                state["epochs"] += 1
                if epoch == 2:
                    break
                list(run.steps(steps=2))
        return run.step, state

    assert job() == job() == (4, {"epochs": 3})


def test_an_epoch_without_an_inner_loop_is_one_step(tmp_path):
    def job(crash_at=None):
        with sr.Run(tmp_path, save_every=1) as run:
            run.track(seen=(seen := []))
            for epoch in run.epochs(3):
                if epoch == crash_at:
                    raise Crash
                seen.append(epoch)
                run.log(epoch=epoch)
        return seen

    with pytest.raises(Crash):
        job(crash_at=2)
    assert (job(), column(tmp_path, "step")) == ([0, 1, 2], [1, 2, 3])


def test_steps_cap_a_pass(tmp_path):
    with sr.Run(tmp_path) as run:
        seen = [[run.epoch_end for _ in run.steps(range(9), steps=2)] for _ in run.epochs(2)]
    assert seen == [[False, True]] * 2


def test_a_loader_may_give_way_to_another_between_epochs(tmp_path):
    def job(crash_at=None):
        with sr.Run(tmp_path, save_every=1) as run:
            small, large = DataLoader(range(4), 2), DataLoader(range(4), 4)
            for epoch in run.epochs(2):
                if epoch == crash_at:
                    raise Crash
                for batch in run.steps(large if epoch else small):
                    run.log(size=len(batch))

    with pytest.raises(Crash):
        job(crash_at=1)
    job()
    assert column(tmp_path, "size") == [2, 2, 4]


@pytest.mark.parametrize("place", [("before pass", 3), ("backward", 5)])
def test_another_batch_size_is_refused_between_and_within_epochs(tmp_path, monkeypatch, place):
    cut_off(tmp_path, [Phase()], place)
    old, size = LOADERS["shuffled"](), place[1] + 1
    monkeypatch.setattr(
        "tests.run.shapes.LOADERS", {"shuffled": lambda: DataLoader(old.dataset, size)}
    )
    with pytest.raises(ChangeError, match=r"run\.batch_size: 3 -> "):
        script(tmp_path, [Phase()])
    assert record(tmp_path)["attempts"][-1]["status"] == "refused"


def wrapped(steps):
    yield from steps


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda run: list(enumerate(run.steps([1]))), r"run\.enumerate"),
        (lambda run: list(enumerate(wrapped(run.steps([1])), 1)), r"run\.enumerate"),
        (lambda run: [list(run.steps([1])) for _ in range(2)], "second time in one epoch"),
        (lambda run: run.steps([1], epochs=2), "one pass"),
        (lambda run: run.epochs(2), "still open"),
        (lambda run: run.track(late=[]), "too late"),
    ],
)
def test_misuse_inside_an_epoch_is_explained(tmp_path, misuse, message):
    with pytest.raises(UsageError, match=message), sr.Run(tmp_path) as run:
        for _ in run.epochs(2):
            misuse(run)


def test_the_built_in_enumerate_may_go_around_the_epochs(tmp_path):
    with sr.Run(tmp_path) as run:
        assert [list(run.steps([i])) for i, _ in enumerate(run.epochs(2))] == [[0], [1]]


def test_a_generator_that_outlives_each_epochs_loader_must_be_tracked(tmp_path):
    def job(folder, **tracked):
        with sr.Run(folder) as run:
            run.track(**tracked)
            for _ in run.epochs(2):
                list(run.steps(DataLoader(range(4), shuffle=True, generator=generator)))

    generator = torch.Generator()
    with pytest.raises(UsageError, match=r"same Generator.*run\.track"):
        job(tmp_path / "a")
    job(tmp_path / "b", generator=generator)


def test_a_stop_that_the_script_catches_still_ends_the_run(tmp_path):
    with pytest.raises(KeyboardInterrupt), sr.Run(tmp_path) as run:
        for _ in run.epochs(3):
            try:
                for _ in run.steps(steps=2):
                    signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                continue
    assert (saved_steps(tmp_path), record(tmp_path)["status"]) == ([1], "stopped")


class Wrapped:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def grown(loader, epoch):
    loader.dataset.length = 4 + 2 * epoch
    return loader


@pytest.mark.parametrize("prepare", [lambda loader, _: Wrapped(loader), grown])
def test_each_epoch_may_wrap_or_resize_the_same_loader(tmp_path, prepare):
    def job(folder, fate):
        with sr.Run(folder, save_every=1) as run:
            loader = LOADERS["own generator"]()
            run.track(seen=(seen := []))
            for epoch in run.epochs(4):
                for index, x in run.enumerate(prepare(loader, epoch)):
                    fate((epoch, index))
                    seen.append(x.tolist())
        return seen

    for place in [(1, 0), (2, 0), (2, 1), (3, 0)]:
        with pytest.raises(Crash):
            job(tmp_path / "cut", Fate(place))
    assert job(tmp_path / "cut", Fate()) == job(tmp_path / "whole", Fate())


@pytest.mark.parametrize("loader", ["own generator", "own sampler"])
def test_a_loader_with_a_twin_keeps_its_state_through_many_resumes(tmp_path, loader):
    def job(folder, hook=lambda run: None):
        with sr.Run(folder, save_every=3) as run:
            data, _twin = spoilt.LOADERS[loader](), spoilt.LOADERS[loader]()
            for nested in (True, False, True):
                for _ in run.epochs(3) if nested else [0]:
                    for x in run.steps(data, epochs=None if nested else 2):
                        hook(run)
                        run.log(data=x[0, 0])

    job(tmp_path / "whole")
    for step in range(4, 24, 3):
        with pytest.raises(Crash):
            job(tmp_path / "cut", At(step))
    job(tmp_path / "cut")
    assert column(tmp_path / "cut", "data") == column(tmp_path / "whole", "data")
