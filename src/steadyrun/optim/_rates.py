"""Reading and setting an optimizer's learning rate."""

import torch
from torch.optim import Optimizer

from steadyrun._numbers import real_number
from steadyrun.optim._groups import Group


def get_lr(optimizer: Optimizer) -> float:
    """The learning rate of the first parameter group.

    >>> get_lr(torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=0.1))
    0.1
    """
    return float(_groups(optimizer)[0]["lr"])


def set_lr(optimizer: Optimizer, lr: float, *, keep_ratios: bool = False) -> None:
    """Set the learning rate of every parameter group.

    With `keep_ratios`, the first group gets `lr` and the others keep their ratio to it, also
    through a rate of 0: each group notes its ratio under the key `"lr_ratio"`.

    >>> layer = torch.nn.Linear(2, 2)
    >>> opt = torch.optim.SGD([{"params": layer.weight}, {"params": layer.bias, "lr": 2}], lr=1)
    >>> set_lr(opt, 0.1, keep_ratios=True)
    >>> [group["lr"] for group in opt.param_groups]
    [0.1, 0.2]
    """
    rate = real_number("lr", lr, 0)
    groups = _groups(optimizer)
    first = get_lr(optimizer)
    ratios = [_ratio(group, first) if keep_ratios else 1.0 for group in groups]
    for group, ratio in zip(groups, ratios, strict=True):
        if keep_ratios:
            group["lr_ratio"] = ratio
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].fill_(rate * ratio)  # a captured or compiled step reads this very tensor
        else:
            group["lr"] = rate * ratio


def _groups(optimizer: Optimizer) -> list[Group]:
    if not hasattr(optimizer, "param_groups"):  # not isinstance: many libraries wrap theirs
        raise TypeError(
            f"optimizer must be one torch optimizer, but is a {type(optimizer).__name__}."
        )
    return optimizer.param_groups


def _ratio(group: Group, first: float) -> float:
    rate, noted = float(group["lr"]), float(group.get("lr_ratio", 1.0))
    # Dividing anew each step would let rounding errors pile up. The slack is float32's.
    if abs(rate - first * noted) <= 1e-6 * rate:
        return noted
    if first == 0:
        raise ValueError(
            f"The first group's rate is 0 and another's is {rate}, so there is no ratio to keep. "
            "Build the optimizer with the rates that it should have after warm-up."
        )
    return rate / first
