import numpy as np
import pytest
import torch

from steadyrun._tensors import fingerprint


@pytest.mark.parametrize("make", [torch.zeros, np.zeros, lambda size: [0] * size])
def test_one_element_anywhere_counts_and_the_order_of_keys_does_not(make):
    values = make(9000)
    before = fingerprint({"a": values, "b": 1})
    assert before == fingerprint({"b": 1, "a": make(9000)}) != fingerprint({"b": values, "a": 1})
    values[4321] = 1
    assert fingerprint({"a": values, "b": 1}) != before
