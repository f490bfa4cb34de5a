"""Which seed decides a run."""

import contextlib

import pytest
import torch
from torch.utils.data import DataLoader

import steadyrun as sr
from steadyrun.errors import ChangeError
from tests.run.training import Crash, noise, record
from tests.support import processes


def job(folder, before=None, inside=None, crash_at=None, **options):
    """The initial weights, the order, and the draws of the steps."""
    rank = sr.dist.get_rank()
    if before is not None:
        torch.manual_seed(before + rank)
    with contextlib.suppress(Crash), sr.Run(folder, save_every=1, **options) as run:
        if inside is not None:
            torch.manual_seed(inside + rank)
        run.track(seen=sr.per_rank(seen := [torch.rand(()).item(), [], []]))
        for batch in run.steps(DataLoader(range(16), 4, shuffle=True)):
            if run.step == crash_at:
                raise Crash
            seen[1] += batch.tolist()
            seen[2] += [noise()]
    return seen


def differ_in_all(one, other):
    return all(a != b for a, b in zip(one, other, strict=True))


@pytest.mark.parametrize("where", ["before", "inside"])
def test_the_scripts_seed_decides_all_and_a_resume_keeps_it(tmp_path, capsys, where):
    expected = job(tmp_path / "one", **{where: 1})
    assert differ_in_all(expected, job(tmp_path / "two", **{where: 2}))
    job(tmp_path / "cut", crash_at=2, **{where: 1})
    job(tmp_path / "cut", crash_at=3, **{where: 99})  # as from the clock
    assert "now sets the seed 99, but the run keeps" in capsys.readouterr().err
    shifted = job(
        tmp_path / "fork", fork_from=tmp_path / "cut", allow_change="run.seed", **{where: 9}
    )
    assert job(tmp_path / "cut") == expected
    assert shifted[2][:2] == expected[2][:2] and shifted[2][2] != expected[2][2]


def test_an_explicit_seed_beats_one_before_the_block_and_joins_one_inside(tmp_path):
    assert job(tmp_path / "a", before=1, seed=5) == job(tmp_path / "b", before=5)
    both = job(tmp_path / "c", inside=1, seed=5)
    assert differ_in_all(both[1:], job(tmp_path / "d", inside=1, seed=6)[1:])
    assert differ_in_all(both[1:], job(tmp_path / "e", inside=2, seed=5)[1:])


@pytest.mark.parametrize(("then", "now"), [({"seed": 5}, {}), ({"before": 5}, {"seed": 0})])
def test_a_changed_seed_argument_is_refused(tmp_path, then, now):
    job(tmp_path, crash_at=2, **then)
    with pytest.raises(ChangeError, match=r"run\.seed: 5 -> 0"):
        job(tmp_path, **now)


def test_an_allowed_config_seed_takes_effect_through_manual_seed(tmp_path):
    job(tmp_path, before=1, crash_at=2, config={"seed": 1})
    job(tmp_path, before=2, config={"seed": 2}, allow_change="seed")
    assert record(tmp_path)["seed"] == 2


def test_what_an_earlier_run_leaves_is_not_the_scripts_seed(tmp_path):
    unseeded = job(tmp_path / "a", seed=0)
    job(tmp_path / "b", before=3)
    with sr.Run(tmp_path / "no loop", seed=3):
        pass
    expected = torch.rand((), generator=torch.Generator().manual_seed(3))
    assert torch.rand(()) == expected  # its numbers go on as they would have
    assert job(tmp_path / "c") == unseeded


def test_set_seed_counts_however_large_the_seed(tmp_path):
    sr.seeding.set_seed(2**40)
    job(tmp_path)
    assert record(tmp_path)["seed"] == 2**40


def test_what_is_built_before_the_block_is_not_built_again_inside_it(tmp_path):
    torch.manual_seed(1)
    teacher = torch.rand(()).item()
    assert job(tmp_path)[0] != teacher


def on_ranks(folder):
    sr.dist.init()
    return [job(folder / where, **{where: 1})[1] for where in ("before", "inside")]


def test_rank_0s_seed_decides_the_order(tmp_path):
    for shares in zip(*processes.run_ranks(2, on_ranks, tmp_path), strict=True):
        assert sorted(shares[0] + shares[1]) == list(range(16))
