"""The choice of device, on pretended accelerators."""

import pytest
import torch

from steadyrun import dist
from steadyrun.dist._devices import backend_for, claim_device
from steadyrun.errors import UsageError


@pytest.fixture
def pretend(monkeypatch):
    def machine(kind, count, current=0):
        made_current = []
        for name, fake in {
            "current_accelerator": lambda check_available: torch.device(kind),
            "device_count": lambda: count,
            "current_device_index": lambda: current,
            "set_device_index": made_current.append,
        }.items():
            monkeypatch.setattr(torch.accelerator, name, fake)
        return made_current

    return machine


@pytest.mark.parametrize(
    ("count", "current", "local_rank", "index"),
    [
        pytest.param(4, 0, 3, 3, id="by local rank"),
        pytest.param(1, 0, 3, 0, id="srun --gpus-per-task=1"),
        pytest.param(4, 0, None, 1, id="by rank when there is no local rank"),
        pytest.param(4, 2, 3, 2, id="the user's choice stays"),
    ],
)
def test_gpu(pretend, count, current, local_rank, index):
    made_current = pretend("cuda", count, current)
    assert claim_device(5, local_rank, 8, share=False) == torch.device("cuda", index)
    assert made_current == [index]


def test_too_few_gpus_for_torchrun(pretend, monkeypatch):
    pretend("cuda", 1)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    with pytest.raises(UsageError, match="--nproc-per-node"):
        claim_device(1, 1, 2, share=False)
    assert claim_device(1, 1, 2, share=True) == torch.device("cuda", 0)


def test_mps_is_used_only_alone(pretend):
    pretend("mps", 1)
    assert dist.init() == torch.device("mps")
    assert claim_device(0, 0, 2, share=False) == torch.device("cpu")


@pytest.mark.parametrize(("nccl", "backend"), [(True, "cpu:gloo,cuda:nccl"), (False, "gloo")])
def test_backend(monkeypatch, nccl, backend):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: nccl)
    assert backend_for(torch.device("cuda", 1)) == backend
    assert backend_for(torch.device("cpu")) == "gloo"


@pytest.mark.gpu
def test_a_real_gpu():
    assert torch.ones(1, device="cuda").device == dist.init()
