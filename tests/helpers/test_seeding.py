import os
import random

import numpy as np
import pytest
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from steadyrun import seeding
from tests.support import processes


def draws():
    return random.gauss(0, 1), np.random.randn(), torch.randn(()).item()


@pytest.mark.parametrize("seed", [0, np.int64(66), 2**64 - 1])
def test_a_seed_repeats_every_generator(seed):
    seeding.set_seed(seed)
    first = draws()
    seeding.set_seed(seed)
    assert draws() == first != draws()


@pytest.mark.parametrize("seed", [-1, 2**64, 1.0, None, "1"])
def test_bad_seeds(seed):
    with pytest.raises((ValueError, TypeError), match="seed must be"):
        seeding.set_seed(seed)


def settings_after_seeding():
    seeding.set_seed(0, deterministic=True)
    seeding.set_seed(1)
    return torch.are_deterministic_algorithms_enabled(), os.environ["CUBLAS_WORKSPACE_CONFIG"]


def test_deterministic_stays_on():
    child = processes.start(settings_after_seeding, env={"CUBLAS_WORKSPACE_CONFIG": None})
    assert child.result == (True, ":4096:8")


def draw_in_worker(index):
    return random.random(), np.random.rand()


def two_epochs():
    seeding.set_seed(3)
    loader = torch.utils.data.DataLoader(
        range(2), num_workers=2, collate_fn=draw_in_worker, worker_init_fn=seeding.seed_worker
    )
    return [number for _ in range(2) for pair in loader for number in pair]


def test_workers_epochs_and_ranks_draw_differently_and_repeat():
    first, second = processes.run_ranks(2, two_epochs)
    assert len({*first, *second}) == 16
    assert processes.start(two_epochs).result == first


def test_derive_and_reseed_never_change():
    seed = seeding.derive(0, "step", 7)
    assert seed == xxhash.xxh3_128_intdigest(b"i0;s4:stepi7;") == 0xE3A236F1D6B676E1A853EF6BBC616292
    assert seeding.derive(np.int64(0), "step", 7) == seed
    assert seeding.derive_each(0, "5%", share=3)(7) == seeding.derive(0, "5%", 7, 3)
    seeding.reseed(4 << 96 | 3 << 64 | 2 << 32 | 1)
    assert torch.initial_seed() == 1
    assert np.random.rand() == np.random.RandomState(2).rand()
    assert random.random() == random.Random(3).random()


parts = st.lists(st.integers(-2, 12) | st.text("is1:;", max_size=3), max_size=3)


@given(parts, parts)
def test_derive_is_unambiguous(a, b):
    assert (seeding.derive(*a) == seeding.derive(*b)) == (a == b)


def test_preserved_puts_the_generators_back_even_after_an_exception():
    seeding.set_seed(1)
    expected = draws(), draws()
    seeding.set_seed(1)
    first = draws()
    with pytest.raises(KeyError), seeding.preserved(torch.device("cpu")):
        seeding.reseed(seeding.derive("other"))
        raise KeyError
    assert (first, draws()) == expected
