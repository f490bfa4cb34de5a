"""Load a model's weights from wherever they are."""

import os
from typing import Any

import torch

from steadyrun.checkpoint._foreign._outline import Weights, read_all
from steadyrun.checkpoint._source import Source, checked_prefix, use_source
from steadyrun.checkpoint._target import Target


def load_weights(
    source: str | os.PathLike[str],
    model: torch.nn.Module | None = None,
    *,
    at: str | int = "last",
    name: str | None = None,
    strict: bool = True,
    prefix: str = "",
    optimizer: torch.optim.Optimizer | None = None,
) -> dict[str, Any]:
    """A model's weights on the CPU, under clean keys; also loaded into `model`, if given.

    `source` is a run or its mirror's address, one of its checkpoints, or another tool's file or
    folder. No code from it runs, and its optimizer state is not read.

    `at` picks among checkpoints, as in
    `checkpoint.find`, and `name` among the models in one, such as `"ema"`. `prefix` takes only the
    keys under it, and removes it. `optimizer` gives the order of EMA tensors that have no names.
    The parts that a run's ranks held are joined; `name="model@2"` takes rank 2's alone.

    Weights that do not fit raise `CheckpointError` and leave the model as it was. `strict=False`
    allows missing and unexpected keys, as long as some key matches; never a wrong shape.

    >>> trained, fresh = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
    >>> torch.save({"epoch": 3, "model": torch.nn.DataParallel(trained).state_dict()}, "old.pt")
    >>> list(load_weights("old.pt", fresh))
    ['weight', 'bias']
    >>> torch.equal(fresh.weight, trained.weight.cpu())
    True
    """
    if model is not None and not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a torch.nn.Module or None, not a {type(model).__name__}")
    if optimizer is not None and model is None:
        raise ValueError("optimizer= needs the model too, which has the parameters' names.")
    prefix = checked_prefix(prefix)
    target = None if model is None else Target(model)

    def read(found: Source) -> Weights:
        if target is None:
            return read_all(found.outline(prefix), found.path)
        outline = found.outline(prefix, target.values, target.hints(optimizer, prefix))
        return read_all(target.fit(outline, found, strict=strict, prefix=prefix), found.path)

    weights = use_source(source, at, name, read, () if target is None else target.values)
    if target is not None:
        target.load(weights, strict=strict)
    return weights
