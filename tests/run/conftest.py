import pytest

from tests.run.training import train
from tests.support.bits import outcome


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory):
    """The outcome of `train` with its defaults."""
    folder = tmp_path_factory.mktemp("uninterrupted")
    train(folder)
    return outcome(folder)
