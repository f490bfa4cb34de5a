import functools
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from steadyrun import optim

SCHEDULES = [
    optim.linear_lr,
    optim.cosine_lr,
    optim.exponential_lr,
    functools.partial(optim.warmup_stable_decay_lr, decay_steps=1),
]


def sgd(*rates):
    return torch.optim.SGD([{"params": [torch.ones(1)], "lr": rate} for rate in rates])


def rates(opt):
    return [float(group["lr"]) for group in opt.param_groups]


def test_set_lr_sets_every_group_and_a_tensor_in_place():
    opt = sgd(tensor := torch.tensor(1.0), 3.0)
    optim.set_lr(opt, 0.5)
    assert (optim.get_lr(opt), rates(opt), tensor) == (0.5, [0.5, 0.5], 0.5)


def test_ratios_survive_a_rate_of_zero_and_a_resume_without_drift():
    opt = sgd(1.0, 0.3)
    optim.set_lr(opt, 0, keep_ratios=True)
    resumed = sgd(1.0, 1.0)
    resumed.load_state_dict(opt.state_dict())
    for step in range(1001):
        optim.set_lr(resumed, optim.cosine_lr(3, 1, step, 1000, warmup_steps=9), keep_ratios=True)
    assert rates(resumed) == [1.0, 0.3]
    resumed.param_groups[1]["lr"] = 4.0
    optim.set_lr(resumed, 2, keep_ratios=True)
    assert rates(resumed) == [2, 8]


def test_bad_rates_change_nothing():
    opt = sgd(0.0, 1.0)
    with pytest.raises(ValueError, match="no ratio to keep"):
        optim.set_lr(opt, 1, keep_ratios=True)
    with pytest.raises(ValueError, match="finite"):
        optim.set_lr(opt, float("nan"))
    with pytest.raises(TypeError, match="'1e-3'"):
        optim.set_lr(opt, "1e-3")
    assert rates(opt) == [0, 1]


@given(st.sampled_from(SCHEDULES), st.integers(0, 20), st.integers(1, 20))
def test_every_schedule_rises_falls_and_stays(schedule, warmup, rest):
    total = warmup + rest
    curve = [schedule(0.1, 0.001, step, total, warmup_steps=warmup) for step in range(total + 3)]
    assert curve[:warmup] == pytest.approx([0.1 * step / warmup for step in range(warmup)])
    assert curve[warmup] == 0.1
    assert all(a >= b for a, b in itertools.pairwise(curve[warmup:]))
    assert curve[total:] == [0.001] * 3


@pytest.mark.parametrize(
    ("schedule", "peer"),
    [
        (optim.linear_lr, lambda o: torch.optim.lr_scheduler.LinearLR(o, 1, 0.01, 100)),
        (optim.cosine_lr, lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 100, 0.001)),
        (optim.exponential_lr, lambda o: torch.optim.lr_scheduler.ExponentialLR(o, 0.01**0.01)),
    ],
)
def test_schedules_agree_with_torchs(schedule, peer):
    scheduler = peer(opt := sgd(0.1))
    for step in range(101):
        assert schedule(0.1, 0.001, step, 100) == pytest.approx(optim.get_lr(opt))
        opt.step()
        scheduler.step()


def test_bad_schedules():
    with pytest.raises(ValueError, match="cannot start or end at 0"):
        optim.exponential_lr(0.1, 0, 1, 10)
    with pytest.raises(ValueError, match="6 warm-up steps and 5 decay steps do not fit in 10"):
        optim.warmup_stable_decay_lr(1, 0, 1, 10, warmup_steps=6, decay_steps=5)
    with pytest.raises(TypeError, match="warmup_steps must be an integer"):
        optim.cosine_lr(1, 0, 1, 10, warmup_steps=0.1)


def test_a_list_of_optimizers_is_refused():
    optimizers = [torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1)]
    with pytest.raises(TypeError, match="one torch optimizer, but is a list"):
        optim.get_lr(optimizers)
    with pytest.raises(TypeError, match="one torch optimizer, but is a list"):
        optim.set_lr(optimizers, 0.5)
