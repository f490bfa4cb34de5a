import math
from collections import deque

import numpy as np
import pytest
import torch

from steadyrun._nested import same


@pytest.mark.parametrize(
    ("a", "b", "loosely", "exactly", "in_order"),
    [
        ([math.nan], [float("nan")], True, True, True),
        (torch.tensor([1, math.nan]), torch.tensor([1, math.nan]), True, True, True),
        ({"a": 1, "b": [2]}, {"b": [2], "a": 1}, True, True, False),
        ([1000, 2], [1000.0, 2], True, False, False),
        ({"a": (1, 2)}, {"a": [1, 2]}, True, False, False),
        (np.arange(2), [0, 1], True, False, False),
        (np.zeros((1, 2)), np.zeros(2), False, False, False),
        (deque([[1]]), deque([[True]]), False, False, False),
        (list(range(999)), [*range(998), 0], False, False, False),
        ({"a": None}, {"b": None}, False, False, False),
    ],
)
def test_same(a, b, loosely, exactly, in_order):
    assert same(a, b) is same(b, a) is loosely
    assert same(a, b, exact=True) is exactly
    assert same(a, b, exact=True, ordered=True) is in_order
