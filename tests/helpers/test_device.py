import pytest
import torch

from steadyrun import device


@pytest.fixture
def gpu(monkeypatch):
    def pretend(*capability):
        def has_bf16(including_emulation=True):
            return including_emulation or capability >= (8, 0)

        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capability))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", has_bf16)

    return pretend


@pytest.mark.parametrize("devices", [1, "1", [3], "3,", (0,)])
def test_one_device(devices):
    assert device.trainer_strategy(devices) == "auto"


@pytest.mark.parametrize(("count", "strategy"), [(0, "auto"), (1, "auto"), (4, "ddp")])
def test_all_devices(monkeypatch, count, strategy):
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
    assert {device.trainer_strategy(every) for every in (-1, "-1", "auto")} == {strategy}


@pytest.mark.parametrize("devices", [0, "0", -2, [], "", "two", [0, 0], "0,,1", None, True, 2.0])
def test_bad_devices(devices):
    with pytest.raises(ValueError, match="does not name devices"):
        device.trainer_strategy(devices)


def test_bf16_falls_back_only_on_a_gpu_without_it(gpu):
    for capability in [(), (8, 0)]:
        gpu(*capability)
        assert device.precision_with_fallback("bf16") == "bf16-mixed"
    gpu(7, 0)
    assert device.precision_with_fallback("32-true") == "32-true"
    for kind in ("mixed", "true"):
        with pytest.warns(UserWarning, match="no bf16"):
            assert device.precision_with_fallback(f"bf16-{kind}") == f"16-{kind}"
    with pytest.raises(ValueError, match=r"'fp16' is not.*16-mixed"):
        device.precision_with_fallback("fp16")


@pytest.mark.parametrize(
    ("capability", "suited"), [((), False), ((6, 1), False), ((8, 6), True), ((10, 0), True)]
)
def test_suited_for_compile(gpu, capability, suited):
    gpu(*capability)
    assert device.suited_for_compile() is suited
