import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from steadyrun import sequences


@given(st.lists(st.sampled_from([0, 1, 2, 3, 254, 255])), st.integers(1, 3))
def test_runs_against_groupby_in_uint8(x, min_len):
    groups = [list(g) for _, g in itertools.groupby(enumerate(x), lambda item: item[1] - item[0])]
    groups = [group for group in groups if len(group) >= min_len]
    values, starts, lengths = sequences.find_consecutive_runs(np.array(x, np.uint8), min_len)
    assert [run.tolist() for run in values] == [[value for _, value in g] for g in groups]
    assert starts.tolist() == [group[0][0] for group in groups]
    assert lengths.tolist() == [len(group) for group in groups]


def test_runs_of_other_input():
    assert [len(part) for part in sequences.find_consecutive_runs([])] == [0, 0, 0]
    assert sequences.find_consecutive_runs(torch.tensor([4, 5, 9]))[2].tolist() == [2, 1]
    with pytest.raises(ValueError, match=r"shape \(1, 2\)"):
        sequences.find_consecutive_runs([[1, 2]])
    with pytest.raises(TypeError, match="holds bool"):
        sequences.find_consecutive_runs([True, False])


@pytest.mark.parametrize(
    ("a", "b", "as_given", "when_sorted"),
    [
        ([1, 2], torch.tensor([1, 2]), True, True),
        ((2, 1), np.array([1, 2]), False, True),
        (torch.ones(2, 2, dtype=torch.bfloat16, requires_grad=True), np.ones((2, 2)), True, True),
        (torch.tensor(3), 3, True, True),
        ([[1], [2, 3]], [torch.tensor([2, 3]), np.array([1])], False, True),
        ([[1, 2]], [[2, 1]], False, False),
        (np.ones(2), np.ones((1, 2)), False, False),
        (np.ones((0, 2)), np.ones(0), False, False),
        ([1, 1], [1], False, False),
        (["1"], [1], False, False),
        ([np.nan], [np.nan], False, False),
        (None, None, False, False),
        (None, [], False, False),
        (np.array([None]), np.array([None]), False, False),
        (np.array([np.ones(2), [1]], object), np.array([np.ones(2), [1]], object), True, True),
    ],
)
def test_equal(a, b, as_given, when_sorted):
    assert sequences.equal(a, b) is sequences.equal(b, a) is as_given
    assert sequences.equal(a, b, sort=True) is when_sorted


def test_small_helpers():
    assert sequences.as_list(items := [1]) is items
    assert sequences.as_list(None) == [None]
    assert sequences.coalesce(None, None, default=4) == 4
    assert sequences.find_first(lambda n: n > 2, itertools.count()) == 3
    assert sequences.find_first(bool, [0, ""]) is None
    with pytest.raises(TypeError, match="Item 1 must be a list, but is 'ab'"):
        sequences.concat([["a"], "ab"])


def test_endless_list():
    items = sequences.EndlessList("abc")
    assert (items[3], items[np.int64(9)], items[-1], items[1:9]) == ("a", "a", "c", ["b", "c"])
    assert list(items) == ["a", "b", "c"]
    with pytest.raises(IndexError):
        sequences.EndlessList()[0]


def test_order_is_ignored_also_among_items_that_cannot_be_sorted():
    assert sequences.equal([1, "a", 2j], [2j, "a", 1.0], sort=True)
    assert not sequences.equal([1, "a", 1], ["a", 1, "a"], sort=True)
    assert not sequences.equal([None, 1], [1, None], sort=True)
