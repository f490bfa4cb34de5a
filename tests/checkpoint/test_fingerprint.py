import numpy as np
import pytest
import torch
import xxhash

from steadyrun._tensors import fingerprint


@pytest.mark.parametrize("make", [torch.zeros, np.zeros, lambda size: [0] * size])
def test_one_element_anywhere_counts_and_the_order_of_keys_does_not(make):
    values = make(9000)
    before = fingerprint({"a": values, "b": 1})
    assert before == fingerprint({"b": 1, "a": make(9000)}) != fingerprint({"b": values, "a": 1})
    values[4321] = 1
    assert fingerprint({"a": values, "b": 1}) != before


def test_a_shapeless_one_is_the_hash_that_format_1_stored():
    array = np.arange(6, dtype="<f4")
    stored = f"hash {xxhash.xxh3_128_hexdigest(array.tobytes())[:12]}"
    forms = [array, torch.from_numpy(array), torch.from_numpy(array).view(2, 3)]
    assert {fingerprint(form, shapeless=True) for form in forms} == {stored}
    assert fingerprint(forms[1]) != fingerprint(forms[2])
