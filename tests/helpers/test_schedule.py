import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler

from steadyrun.schedule import FrequencyScheduler, calculate_steps


def test_known_schedules():
    assert list(FrequencyScheduler(20, [3, 5], [0, 10])) == [0, 3, 6, 9, 15, 20]
    assert list(FrequencyScheduler(10, iters=[7, 3, 3, 99])) == [0, 3, 7, 10]
    assert list(FrequencyScheduler(10, 4)) == [0, 4, 8, 10]
    assert list(FrequencyScheduler(10)) == [0, 10]
    assert list(FrequencyScheduler(0)) == [0]


@given(st.integers(0, 60), st.dictionaries(st.integers(0, 70), st.integers(1, 12), max_size=5))
def test_against_a_brute_force_model(last, frequency_after):
    steps = sorted(frequency_after)
    when = FrequencyScheduler(last, [frequency_after[step] for step in steps], steps)

    def fires(step):
        earlier = [start for start in steps if start < step]
        return step in (0, last) or bool(earlier and step % frequency_after[earlier[-1]] == 0)

    expected = [step for step in range(last + 1) if fires(step)]
    assert [step for step in range(80) if when(step)] == list(when) == expected
    assert len(when) == len(expected)


def test_a_trillion_steps_are_never_walked():
    when = FrequencyScheduler(10**12, [1, 2], [0, 10**11])
    assert len(when) == 1 + 10**11 + 45 * 10**10
    assert when(np.int64(10**12 - 2))
    assert np.int64(10**12 - 1) not in when
    assert when.get_iterations(3) == [0, 1, 2]


def test_tags_and_disable():
    when = FrequencyScheduler(10, 5)
    when.set_tag("debug", False)
    assert [when(5, tag) for tag in ("target", "context", "info", "debug")] == [True] * 3 + [False]
    when.set_all_tags(False)
    assert (when(5), when(5, "info")) == (True, False)
    when.disable(True)
    assert not when(5)
    when.disable(False)
    assert when(5)
    own = FrequencyScheduler(10, 5, tags={"plot": False, "save": True})
    assert (own(5, "plot"), own(5, "save")) == (False, True)
    with pytest.raises(ValueError, match=r"no tag 'info'.*'plot', 'save'"):
        own(5, "info")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((10, [1, 2], [5, 0]), ValueError, r"must rise, but is \[5, 0\]"),
        ((10, [1, 2], [0]), ValueError, "Each frequency needs"),
        ((10, [1, 2]), ValueError, "Each frequency needs"),
        ((10, [0], [0]), ValueError, r"frequencies\[0\] must be at least 1"),
        ((10, [1], [0], [3]), ValueError, "not both"),
        ((-1,), ValueError, "last_step"),
        ((1e3,), TypeError, "integer, but is 1000.0"),
        ((10, None, None, 3), TypeError, "iters must be a list"),
    ],
)
def test_bad_schedules(arguments, error, message):
    with pytest.raises(error, match=message):
        FrequencyScheduler(*arguments)


def test_asking_for_too_many_iterations():
    with pytest.raises(ValueError, match="has only 3"):
        FrequencyScheduler(10, 5).get_iterations(4)


@given(st.integers(1, 90), st.integers(1, 4), st.integers(1, 9), st.booleans(), st.integers(1, 4))
def test_calculate_steps_agrees_with_a_distributed_loader(size, ranks, batch, drop_last, group):
    sampler = DistributedSampler(range(size), ranks, rank=0, drop_last=drop_last)
    loader = DataLoader(range(size), batch, sampler=sampler, drop_last=drop_last)
    steps = calculate_steps(3, size, ranks, batch, drop_last=drop_last, accumulate=group)
    assert steps == 3 * len(range(0, len(loader), group))


def test_calculate_steps_refuses_no_devices():
    with pytest.raises(ValueError, match="devices must be at least 1"):
        calculate_steps(1, 10, 0, 2)
