"""Several loops in one block."""

import shutil

import pytest
import torch
from torch.utils.data import DataLoader

import steadyrun as sr
from steadyrun import cli
from steadyrun.errors import ChangeError, DamagedCheckpointError, UsageError
from tests.run.shapes import Phase, cut_off, script
from tests.run.training import Crash, column, record, saved_steps
from tests.support.bits import contents, outcome

TWO = [Phase(nested=False), Phase()]  # six steps each


def fine_tune(folder, head_lr=0.1, lr=0.01, warm=3, crash_at=None, **options):
    with sr.Run(folder, save_every=1, **options) as run:
        model = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.Linear(2, 1))
        model[0].requires_grad_(False)
        head = torch.optim.SGD(model[1].parameters(), lr=head_lr)
        run.track(model=model, head=head)
        for opt, steps in ((head, warm), (None, 4)):
            if opt is None:
                model.requires_grad_(True)
                run.track(opt=(opt := torch.optim.Adam(model.parameters(), lr=lr)))
            for step in run.steps(steps=steps):
                if step == crash_at:
                    raise Crash
                model(torch.rand(1)).square().sum().backward()
                opt.step()
                opt.zero_grad()
                run.log(lr=sr.optim.get_lr(opt))


def test_a_head_is_warmed_up_and_then_all_is_fine_tuned(tmp_path):
    fine_tune(tmp_path / "whole")
    for step in (2, 4, 6):
        with pytest.raises(Crash):
            fine_tune(tmp_path / "cut", crash_at=step)
    fine_tune(tmp_path / "cut")
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "whole")
    assert saved_steps(tmp_path / "cut") == [3, 6, 7]


def test_a_phase_may_have_no_step(tmp_path):
    with pytest.raises(Crash):
        fine_tune(tmp_path, warm=0, crash_at=3)
    fine_tune(tmp_path, warm=0)
    assert column(tmp_path, "lr") == [0.01] * 4


def test_a_change_reaches_the_present_phase_and_no_finished_one(tmp_path):
    with pytest.raises(Crash):
        fine_tune(tmp_path, crash_at=6)
    with pytest.raises(ChangeError, match=r"head\.lr"):
        fine_tune(tmp_path, head_lr=0.5)
    with pytest.raises(Crash):
        fine_tune(tmp_path, lr=0.02, crash_at=7, allow_change=["opt.lr"])
    fine_tune(tmp_path, lr=0.02)
    assert column(tmp_path, "lr") == [0.1] * 3 + [0.01] * 2 + [0.02] * 2


def test_an_allowed_change_that_only_a_finished_phase_has_is_refused(tmp_path):
    def job(batch_size, steps, **options):
        with sr.Run(tmp_path, **options) as run:
            list(run.steps(DataLoader(range(4), batch_size), epochs=1))
            list(run.steps(steps=steps))

    job(2, 1)
    with pytest.raises(ChangeError, match=r"(?s)Phase 1.*cannot reach.*batch_size.*run\.phases"):
        job(4, 2, allow_change=["run.batch_size"])
    job(4, 2, allow_change=["run.phases"])
    job(4, 3)  # the permission is remembered
    assert record(tmp_path)["step"] == 5


def test_phases_do_not_share_a_shuffle_and_count_their_own_epochs(tmp_path):
    with sr.Run(tmp_path) as run:
        loader = DataLoader(range(32), 32, shuffle=True)
        seen = [(run.step, run.epoch, x.tolist()) for _ in "ab" for x in run.steps(loader, steps=1)]
    assert [one[:2] for one in seen] == [(1, 0), (2, 0)] and seen[0][2] != seen[1][2]


@pytest.mark.parametrize("nested", [False, True])
def test_a_phase_may_be_appended_to_a_finished_run(tmp_path, nested):
    phases = [Phase(nested, loader="own generator")] * 2
    expected = script(tmp_path / "whole", phases)
    script(tmp_path / "later", phases[:1])
    assert script(tmp_path / "later", phases) == expected
    assert outcome(tmp_path / "later") == outcome(tmp_path / "whole")


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        (TWO[::-1], r"Loop 1 .* was run\.steps, and is now run\.epochs"),
        (TWO[:1], "has 2 phases, but the block ended after 1"),
        ([Phase(False, 3), TWO[1]], r"run\.epochs: 2 -> 3.*fork_from=.*step-00000006"),
    ],
)
def test_other_loops_are_refused_and_nothing_is_lost(tmp_path, phases, message):
    cut_off(tmp_path, TWO, ("backward", 11))
    before = contents(tmp_path / "checkpoints"), sr.read_metrics(tmp_path)
    with pytest.raises(ChangeError, match=message):
        script(tmp_path, phases)
    assert (contents(tmp_path / "checkpoints"), sr.read_metrics(tmp_path)) == before
    assert record(tmp_path)["attempts"][-1]["status"] == "refused"


def test_a_fork_lengthens_an_earlier_phase_or_goes_on_within_a_later_one(tmp_path):
    longer = [Phase(False, 3), TWO[1]]
    cut_off(tmp_path / "parent", TWO, ("backward", 11))
    end = tmp_path / "parent/checkpoints/step-00000006"
    assert script(tmp_path / "a", longer, fork_from=end) == script(tmp_path / "b", longer)
    assert script(tmp_path / "c", TWO, fork_from=tmp_path / "parent") == script(tmp_path / "d", TWO)


def test_the_lost_end_of_a_phase_is_an_error_until_it_is_waived(tmp_path):
    cut_off(tmp_path, TWO, ("backward", 11))
    shutil.rmtree(tmp_path / "checkpoints/step-00000006")
    with pytest.raises(DamagedCheckpointError, match=r"end of phase 1.*run\.phases"):
        script(tmp_path, TWO)
    assert script(tmp_path, TWO, allow_change=["run.phases"])[0] == 12


def test_two_loops_cannot_be_open_at_once(tmp_path):
    with pytest.raises(UsageError, match="still open"), sr.Run(tmp_path) as run:
        for _ in run.steps(steps=2):
            run.steps(steps=2)


def test_a_range_of_epochs_around_run_steps_is_not_taken_for_phases(tmp_path):
    with pytest.raises(UsageError, match=r"run\.epochs"), sr.Run(tmp_path) as run:
        for _ in range(3):
            list(run.steps([1, 2]))
    assert saved_steps(tmp_path) == [2]


def test_a_copy_of_the_last_checkpoint_brings_the_ends_of_earlier_phases(tmp_path):
    cut_off(tmp_path / "run", TWO, ("backward", 11))
    with pytest.raises(SystemExit, match="0"):
        cli.main(["pull", str(tmp_path / "run"), str(tmp_path / "copy"), "--at", "last"])
    assert saved_steps(tmp_path / "copy") == [6, 10]
    assert script(tmp_path / "copy", TWO) == script(tmp_path / "run", TWO)


def test_between_phases_the_best_is_that_of_the_time(tmp_path):
    def job():
        with sr.Run(tmp_path, best="max:score") as run:
            run.track(model=(model := torch.nn.Linear(1, 1)))
            for step in run.steps(steps=3):
                model.bias.data.fill_(step)
                run.log(score=-abs(step - 2))
            seen = [sr.load_weights(run.dir, at=at)["bias"].item() for at in ("best", "last")]
            for step in run.steps(steps=4):
                model.bias.data.fill_(step)
                run.log(score=step)
        return seen

    assert job() == job() == [2, 3]


def test_a_rate_that_is_set_between_two_phases_is_a_setting(tmp_path):
    def rates(rate, steps, **options):
        with sr.Run(tmp_path, **options) as run:
            opt = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1.0)
            run.track(opt=opt)
            list(run.steps(steps=1))
            opt.param_groups[0]["lr"], seen = rate, []
            for _ in run.steps(steps=steps):
                seen.append(opt.param_groups[0]["lr"])
                opt.param_groups[0]["lr"] /= 2
        return seen

    assert rates(0.5, 1) + rates(0.5, 2) == [0.5, 0.25]
    with pytest.raises(sr.errors.ChangeError, match=r"opt\.lr: 0\.5 -> 4\.0"):
        rates(4.0, 3)
    assert rates(4.0, 3, allow_change=["opt.lr"]) + rates(4.0, 4) == [1.0, 0.5]
