import pytest

from tests.cluster import job
from tests.support.processes import reaping, run_ranks
from tests.support.slurm import private_slurm


@pytest.fixture(scope="package")
def _daemons():
    with private_slurm() as slurm:
        yield slurm


@pytest.fixture
def slurm(_daemons):
    yield _daemons
    _daemons.cancel_all()


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("STEADYRUN_NO_REQUEUE", raising=False)


@pytest.fixture(scope="package")
def uninterrupted(tmp_path_factory):
    """The outcome of `job.py` on two ranks when nothing happens to it."""
    folder = tmp_path_factory.mktemp("uninterrupted")
    with pytest.MonkeyPatch.context() as patch, reaping():
        patch.chdir(folder)
        run_ranks(2, job.train, "plain", env={"CUDA_VISIBLE_DEVICES": ""})
    bits, losses = job.outcome(folder)
    assert [step for step, _ in losses] == list(range(1, job.STEPS + 1))
    return bits, losses
