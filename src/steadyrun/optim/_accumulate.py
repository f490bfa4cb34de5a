"""One optimizer step from several batches."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, SupportsFloat, TypeVar

import torch
from torch import nn

from steadyrun._microbatches import under_way
from steadyrun._numbers import real_number
from steadyrun.dist import has_peers, is_initialized

T = TypeVar("T")


def accumulate(
    batches: Iterable[T], *models: nn.Module, weights: Iterable[SupportsFloat] | None = None
) -> Iterator[tuple[T, float]]:
    """Yield `(batch, scale)` for one step's batches, holding back gradient sync until the last.

    Multiply each batch's mean loss by `scale`, and run both passes inside the loop. `scale` is
    `1 / len(batches)`, so a short last group counts in full. With `weights`, the number of items
    (tokens, say) that each loss is the mean of, the gradient equals that of one large batch over
    all ranks; every rank must then pass them.

    `models` may be plain, DDP, FSDP2, or compiled. While sync is held back, FSDP2 keeps whole
    gradients on every rank; leave the model out to reduce them after each batch instead.

    In a loop with `microbatches=`, the scales add up to 1 over all ranks, and the gradients are
    there, summed in a fixed order, once this loop has ended. A rank that is short of batches may
    get a filler with the scale 0, of which neither gradients nor logged values count.

    >>> model = nn.Linear(2, 1)
    >>> batches = [torch.ones(3, 2), torch.ones(1, 2)]
    >>> for x, scale in accumulate(batches, model, weights=[3, 1]):
    ...     (model(x).mean() * scale).backward()
    >>> model.bias.grad
    tensor([1.])
    """
    if isinstance(batches, torch.Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be a list of batches, but is a {type(batches).__name__}. "
            "run.steps(loader, accumulate=n) yields such lists."
        )
    for model in models:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"Each model must be a torch.nn.Module, but one is a {type(model).__name__}. "
                "Weights go by keyword: accumulate(batches, model, weights=...)."
            )
    group = list(batches)
    sizes = None if weights is None else _checked(weights, len(group))
    if (step := under_way()) is not None:
        return step.accumulate(group, models, sizes)
    if not group:
        raise ValueError("batches is empty. A step needs at least one batch.")
    syncing = list(_syncing_modules(models)) if is_initialized() else []
    scales = [1 / len(group)] * len(group) if sizes is None else _weighted_scales(sizes, syncing)
    return _hold_back_sync(list(zip(group, scales, strict=True)), syncing)


def _syncing_modules(modules: Iterable[nn.Module]) -> Iterator[object]:
    """The outermost modules that reduce gradients."""
    for module in modules:
        # Asked of the class, since a compiled module forwards attributes and a miss is slow.
        if hasattr(type(module), "no_sync") or hasattr(type(module), "set_requires_gradient_sync"):
            yield module
        else:
            yield from _syncing_modules(module.children())


def _checked(weights: Iterable[SupportsFloat], count: int) -> list[float]:
    if not isinstance(weights, Iterable):
        raise TypeError(f"weights must hold one number for each batch, but is {weights!r}.")
    sizes = [real_number(f"weights[{i}]", weight, 0) for i, weight in enumerate(weights)]
    if len(sizes) != count:
        raise ValueError(f"There are {count} batches but {len(sizes)} weights. Give one for each.")
    return sizes


def _weighted_scales(sizes: list[float], syncing: list[object]) -> list[float]:
    totals = [math.fsum(sizes)]
    if has_peers("accumulate() with weights"):
        ranks = getattr(syncing[0], "process_group", None) if syncing else None
        totals *= torch.distributed.get_world_size(ranks)
        torch.distributed.all_gather_object(totals, totals[0], group=ranks)
    # Sync takes the mean over ranks, so a rank's share is measured against the mean total.
    mean_total = math.fsum(totals) / len(totals)
    return [size / mean_total if size else 0.0 for size in sizes]


def _hold_back_sync(pairs: list[tuple[T, float]], syncing: list[Any]) -> Iterator[tuple[T, float]]:
    with contextlib.ExitStack() as held:
        for module in syncing:
            if hasattr(module, "no_sync"):
                held.enter_context(module.no_sync())
            else:
                module.set_requires_gradient_sync(False)
                held.callback(module.set_requires_gradient_sync, True)
        yield from pairs[:-1]
    yield pairs[-1]
