"""What the hardware allows, in the terms that Lightning's `Trainer` takes."""

import re
import warnings
from collections.abc import Sequence

from steadyrun._numbers import whole_number

__all__ = ["precision_with_fallback", "suited_for_compile", "trainer_strategy"]

_PRECISIONS = (
    "64-true",
    "32-true",
    "16-true",
    "16-mixed",
    "bf16-true",
    "bf16-mixed",
    "transformer-engine",
    "transformer-engine-float16",
)
_SHORT_PRECISIONS = {"64": "64-true", "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_TRITON_CAPABILITY = (7, 0)


def trainer_strategy(devices: int | str | Sequence[int]) -> str:
    """Lightning's `strategy` for its `devices`: `"ddp"` for more than one device, else `"auto"`.

    `devices` is a count or a list of indices, either as text too. -1 and `"auto"` count the
    machine's accelerators.

    >>> [trainer_strategy(devices) for devices in (2, "2", [0, 1], "0,1", 1, "3,")]
    ['ddp', 'ddp', 'ddp', 'ddp', 'auto', 'auto']
    """
    return "ddp" if _device_count(devices) > 1 else "auto"


def _device_count(devices: int | str | Sequence[int]) -> int:
    if isinstance(devices, Sequence) and not isinstance(devices, str):
        text = "".join(f"{whole_number('A device index', index)}," for index in devices)
    else:
        text = str(devices).strip()
    if text in ("auto", "-1"):
        import torch

        return torch.accelerator.device_count()
    if re.fullmatch(r"[1-9][0-9]*", text):
        return int(text)
    if "," in text and re.fullmatch(r"([0-9]+ *(, *|$))+", text):
        indices = [int(index) for index in re.findall(r"[0-9]+", text)]
        if len(set(indices)) == len(indices):
            return len(indices)
    raise ValueError(
        f"{devices!r} does not name devices. Give a count such as 2, distinct indices such as "
        "[0, 1] or '0,1', or 'auto' or -1 for all."
    )


def precision_with_fallback(precision: str | int) -> str:
    """A valid Lightning `precision` that this machine can run.

    bf16 becomes 16, with a warning, on a CUDA GPU that lacks it. Nothing else changes, except that
    short forms are spelled out.

    >>> precision_with_fallback("32-true"), precision_with_fallback(16)
    ('32-true', '16-mixed')
    """
    name = _SHORT_PRECISIONS.get(str(precision), str(precision))
    if name not in _PRECISIONS:
        accepted = ", ".join([*_PRECISIONS, *_SHORT_PRECISIONS])
        raise ValueError(f"{precision!r} is not a Lightning precision. Use one of: {accepted}.")
    if not name.startswith("bf16"):
        return name
    import torch

    # Emulated bf16, which torch counts by default, runs on any GPU but without tensor cores.
    if not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False):
        return name
    fallback = name.removeprefix("bf")
    warnings.warn(f"This GPU has no bf16, so {fallback!r} replaces {name!r}.", stacklevel=2)
    return fallback


def suited_for_compile() -> bool:
    """Whether there is a CUDA GPU that `torch.compile` supports: capability 7.0 or later.

    >>> isinstance(suited_for_compile(), bool)
    True
    """
    import torch

    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= _TRITON_CAPABILITY
