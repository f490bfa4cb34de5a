"""A running average that does not wait for the device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, SupportsFloat

from steadyrun._numbers import real_number
from steadyrun.dist import get_world_size, has_peers

if TYPE_CHECKING:
    from torch import Tensor


class AverageMeter:
    """A weighted running average, which starts from `count` values of `avg` if that is given.

    A tensor is detached and summed on its own device. Only reading `val`, `avg` or `sum` waits for
    it; they are floats, and 0 while the meter is empty. `Run.track` can hold a meter.

    >>> meter = AverageMeter()
    >>> meter.update(2, n=3)
    >>> meter.update(4)
    >>> meter.val, meter.avg, meter.sum, meter.count
    (4.0, 2.5, 10.0, 4)
    """

    def __init__(self, avg: SupportsFloat | None = None, count: float = 1) -> None:
        self.reset()
        if avg is not None:
            self.update(avg, count)

    def reset(self) -> None:
        """Forget every value."""
        self.count: float = 0
        self._val: float | Tensor = 0.0
        self._number_sum = 0.0
        self._tensor_sum: float | Tensor = 0.0
        self._rounding: float | Tensor = 0.0

    def update(self, val: SupportsFloat, n: float = 1) -> None:
        """Add `val`, the mean of `n` items. It is ignored unless `n` is positive."""
        weight = real_number("n", n)
        if weight <= 0:
            return
        if hasattr(val, "detach"):
            self._add_tensor(val.detach(), weight)
        elif isinstance(val, str) or not hasattr(val, "__float__"):
            raise TypeError(f"val must be a number or a tensor of one value, but is {val!r}.")
        else:
            self._val = float(val)
            self._number_sum += self._val * weight
        self.count += int(weight) if weight.is_integer() else weight

    def _add_tensor(self, tensor: Tensor, weight: float) -> None:
        if tensor.numel() != 1:
            raise ValueError(
                f"val must be one value, but has the shape {tuple(tensor.shape)}. Pass "
                "val.mean() with n=val.numel()."
            )
        wide = tensor.is_floating_point() and tensor.element_size() == 8
        self._val = value = (tensor if wide else tensor.float()).reshape(()).clone()
        # Kahan's sum keeps float32 accurate over millions of steps. MPS has no float64.
        term = value * weight - self._rounding
        total = term + self._tensor_sum
        self._rounding = (total - self._tensor_sum - term).nan_to_num_(0, 0, 0)
        self._tensor_sum = total

    @property
    def val(self) -> float:
        """The latest value."""
        return float(self._val)

    @property
    def sum(self) -> float:
        """The sum of every `val * n`."""
        return self._number_sum + float(self._tensor_sum) - float(self._rounding)

    @property
    def avg(self) -> float:
        """`sum / count`."""
        return self.sum / self.count if self.count else 0.0

    def reduced(self) -> AverageMeter:
        """A new meter that holds the values of all ranks. Every rank must call it."""
        parts = [(self.sum, self.count)] * get_world_size()
        if has_peers("AverageMeter.reduced()"):
            import torch.distributed

            torch.distributed.all_gather_object(parts, parts[0])
        joined = AverageMeter()
        joined._val = self.val
        joined._number_sum = sum(total for total, _ in parts)
        joined.count = sum(count for _, count in parts)
        return joined

    def state_dict(self) -> dict[str, float]:
        """Plain numbers, from which `load_state_dict` goes on with the same bits."""
        return {
            "val": self.val,
            "count": self.count,
            "number_sum": self._number_sum,
            "tensor_sum": float(self._tensor_sum),
            "rounding": float(self._rounding),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over the values of `state_dict`."""
        if set(state) != set(expected := self.state_dict()):
            raise ValueError(f"A meter's state has the keys {[*expected]}, not {[*state]}.")
        self._val, self.count = state["val"], state["count"]
        self._number_sum = state["number_sum"]
        self._tensor_sum, self._rounding = state["tensor_sum"], state["rounding"]

    def __repr__(self) -> str:
        return f"AverageMeter(avg={self.avg!r}, count={self.count!r})"
