"""Refuses models that are split over the ranks: a run gives each rank its own batches and seeds."""

from __future__ import annotations

from collections.abc import Collection

import torch

from steadyrun._tracking._adapter import Adapter
from steadyrun._tracking._modules import ModuleAdapter
from steadyrun._tracking._optimizers import OptimizerAdapter
from steadyrun.dist import Team, split_parameters
from steadyrun.errors import UsageError


def refuse_split_models(team: Team, adapters: Collection[Adapter]) -> None:
    """On all ranks together, once they are known to track the same names."""
    if team.size == 1:
        return
    parameters: list[tuple[str, torch.Tensor]] = []
    layers = {}
    for adapter in adapters:
        is_per_rank = adapter.scope == "rank"
        if isinstance(adapter, ModuleAdapter):
            own = adapter.parameters()
            parameters += ((f"{adapter.name}.{key}", parameter) for key, parameter in own.items())
            layers[adapter.name] = set() if is_per_rank else set(own)
        elif isinstance(adapter, OptimizerAdapter):
            parameters += ((f"A parameter of {adapter.name}", p) for p in adapter.parameters())
    leaders = team.on_leader(lambda: layers)

    def check() -> None:
        split = split_parameters(a.obj for a in adapters if isinstance(a, ModuleAdapter))
        for name, parameter in parameters:
            if parameter in split:
                raise UsageError(
                    f"{name} is under {split[parameter]}, whose ranks must work on the same batch. "
                    "A run gives each rank its own batches and random numbers, so the result would "
                    "be wrong. Spread the model with fully_shard (FSDP2 or HSDP) or DDP alone."
                )
        for name, keys in layers.items():
            if odd := sorted(keys ^ leaders[name]):
                raise UsageError(
                    f"Only one of ranks 0 and {team.rank} has {name}.{odd[0]}. "
                    "If each rank trains a model of its own on its own batches, track it with "
                    "sr.per_rank. For the stages of a pipeline, use fully_shard (FSDP2) instead."
                )

    team.on_all(check)
