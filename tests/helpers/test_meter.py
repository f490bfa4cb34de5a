import json
import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from steadyrun import dist
from steadyrun.errors import UsageError
from steadyrun.metrics import AverageMeter, _memory, log_memory, memory_stats
from steadyrun.optim import EMA
from steadyrun.timing import Timer
from tests.support import processes


@pytest.mark.parametrize("kind", [float, np.float32, torch.tensor, lambda x: torch.tensor([x])])
def test_known_averages(kind):
    meter = AverageMeter()
    for value, n in [(2, 3), (4, 1), (99, 0), (99, -1)]:
        meter.update(kind(value), n)
    assert (meter.val, meter.avg, meter.sum, meter.count) == (4, 2.5, 10, 4)
    meter.reset()
    assert (meter.val, meter.avg, meter.sum, meter.count) == (0, 0, 0, 0)
    meter = AverageMeter(avg=2, count=4)
    meter.update(kind(7))
    assert meter.avg == 3


def test_a_loss_is_detached_and_copied():
    loss = torch.ones((), requires_grad=True) * 2
    meter = AverageMeter(loss)
    loss.zero_()
    assert (meter.val, meter.avg) == (2, 2)
    assert not any(getattr(value, "requires_grad", False) for value in vars(meter).values())


def test_updates_never_read_the_device():
    meter = AverageMeter()
    for _ in range(3):
        meter.update(torch.ones((), device="meta"))  # reading a meta tensor raises
    assert meter.count == 3


def test_low_precision_does_not_swallow_small_values():
    meter = AverageMeter(torch.tensor(2.0**25, dtype=torch.bfloat16))
    for _ in range(101):
        meter.update(torch.ones((), dtype=torch.bfloat16))
    assert meter.sum == 2**25 + 101


def test_infinity_stays_infinity():
    meter = AverageMeter(torch.tensor(math.inf))
    meter.update(torch.tensor(1.0))
    assert meter.avg == math.inf


def test_a_restored_meter_goes_on_with_the_same_bits():
    straight, resumed = AverageMeter(0.1), AverageMeter(0.1)
    for value in torch.rand(50, generator=torch.Generator().manual_seed(0)):
        state, resumed = json.dumps(resumed.state_dict()), AverageMeter()
        resumed.load_state_dict(json.loads(state))
        resumed.update(value, 3)
        straight.update(value, 3)
    assert resumed.state_dict() == straight.state_dict()


def test_bad_input_changes_nothing():
    meter = AverageMeter(1)
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        meter.update(torch.ones(2))
    with pytest.raises(TypeError, match="but is '3'"):
        meter.update("3")
    with pytest.raises(ValueError, match="has the keys"):
        meter.load_state_dict({"val": 5})
    assert (meter.val, meter.sum, meter.count) == (1, 1, 1)


def reduce_meters():
    dist.init()
    meter = AverageMeter(*[(torch.tensor(2.0), 3), (4, 1), ()][dist.get_rank()])
    return meter.reduced().avg, meter.reduced().count, meter.count


def test_reduction_weighs_ranks_by_their_counts():
    assert processes.run_ranks(3, reduce_meters) == [(2.5, 4, 3), (2.5, 4, 1), (2.5, 4, 0)]
    assert AverageMeter(2, 3).reduced().sum == 6


def test_reduction_before_the_group_exists_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match="have not joined"):
        AverageMeter().reduced()


class NoFloat64(TorchDispatchMode):
    """Stands in for MPS."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        assert getattr(result, "dtype", None) != torch.float64, func
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_meters_timers_and_ema_need_no_float64(dtype):
    model = torch.nn.BatchNorm1d(2).to(dtype)
    with NoFloat64(), Timer(sync=True):
        ema, meter = EMA(model), AverageMeter(torch.tensor(1))
        ema.update()
        with ema.applied():
            meter.update(model.weight.sum())
        assert meter.reduced().avg == 1.5


def memory_around_an_allocation():
    before = memory_stats()
    block = b"x" * 2**26
    during = memory_stats()
    del block
    return before, during, memory_stats()


def test_memory_follows_an_allocation():
    before, during, after = processes.start(memory_around_an_allocation).result
    assert during["resident"] - before["resident"] == pytest.approx(2**26, rel=0.1)
    assert after["peak_resident"] - after["resident"] >= 0.9 * 2**26


def test_memory_without_proc_as_on_macos(monkeypatch, tmp_path):
    expected = memory_stats()["resident"]
    monkeypatch.setattr(_memory, "_LINUX_STATUS", tmp_path / "missing")
    assert memory_stats()["resident"] == pytest.approx(expected, rel=0.1)


def test_log_memory_on_an_accelerator(monkeypatch, capsys):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    for mib, name in enumerate(["memory_allocated", "max_memory_allocated", "memory_reserved"], 1):
        monkeypatch.setattr(torch.cuda, name, lambda mib=mib: mib * 2**20)
    assert log_memory("50%")["reserved"] == 3 * 2**20
    expected = "Memory (50%): allocated 1 MiB, reserved 3 MiB, peak allocated 2 MiB, resident "
    assert expected in capsys.readouterr().err
