import pytest

from tests.faults.soak import Soak


@pytest.mark.slow
def test_a_slice_of_the_soak(tmp_path):
    figures = Soak(tmp_path, seed=0, steps=40).run(signals=14)
    for name in (
        "SIGKILL",
        "SIGTERM",
        "SIGINT",
        "exact runs of 1 rank(s)",
        "exact runs of 2 rank(s)",
    ):
        assert figures[name], name
