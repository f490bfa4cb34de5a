"""Finds models of which each rank computes only a part, so that the ranks need the same batch."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.distributed import get_process_group_ranks
from torch.nn.parallel import DistributedDataParallel

from steadyrun import _torch_private
from steadyrun._collector import instances_of
from steadyrun.dist._layout import Layout, declared
from steadyrun.dist._team import Team

Ranks = frozenset[int]


@dataclass
class Splits:
    """How this process's parameters are spread over the ranks."""

    # The ranks that hold the other parts of a parameter, and compute with them as they are.
    tensors: dict[torch.Tensor, set[Ranks]] = field(default_factory=dict)
    averaged: dict[torch.Tensor, set[Ranks]] = field(default_factory=dict)  # by FSDP2
    stages: dict[Any, Ranks] = field(default_factory=dict)  # each with its pipeline's ranks


def find_splits(known: Iterable[nn.Module] = ()) -> Splits:
    """It searches all live objects, since nothing leads from a module to its pipeline stage, or
    from a function to its model. `gc.freeze` would hide them, so pass the modules that are `known`.
    """
    found, tensors = Splits(), sys.modules.get("torch.distributed.tensor")
    if tensors is None:  # both kinds import it
        return found
    ranks_of = cache(lambda group: frozenset(get_process_group_ranks(group)))
    inner = (module for outer in known for module in outer.modules())
    objects = instances_of(nn.Module, *_torch_private.pipeline_stage_types(), known=inner)
    modules = [one for one in objects if isinstance(one, nn.Module)]
    for stage in (one for one in objects if not isinstance(one, nn.Module)):
        if getattr(stage, "group_size", 1) > 1:
            found.stages[stage] = ranks_of(stage.group or torch.distributed.group.WORLD)
    meshes = {p: mesh for one in modules for p, mesh in _torch_private.fsdp_meshes(one).items()}
    for module in modules:
        for parameter in _torch_private.own_parameters(module):
            if not isinstance(parameter, tensors.DTensor):
                continue
            if (mesh := parameter.device_mesh).get_coordinate() is None:
                continue
            groups = list(map(ranks_of, mesh.get_all_groups()))
            split = [dim for dim, one in enumerate(parameter.placements) if not one.is_replicate()]
            if parameter in meshes:
                gathered = set(map(ranks_of, meshes[parameter].get_all_groups()))
            else:  # FSDP2's own split comes first
                is_under = split and _torch_private.is_under_fsdp(module)
                gathered = set(groups[: split[0] + 1] if is_under else ())
            found.averaged[parameter] = gathered
            if parts := {groups[dim] for dim in split if len(groups[dim]) > 1} - gathered:
                found.tensors[parameter] = parts
    return found


def ddp_groups(known: Iterable[nn.Module], parameters: Iterable[torch.Tensor]) -> set[Ranks]:
    """The ranks over which DDP averages any of `parameters`."""
    wanted, inner = set(parameters), (module for outer in known for module in outer.modules())
    wrappers = (d for d in instances_of(DistributedDataParallel, known=inner) if "reducer" in vars(d))
    groups = {d.process_group for d in wrappers if not wanted.isdisjoint(d.parameters())}
    return {frozenset(get_process_group_ranks(group)) for group in groups}


def layout_for_any_model(team: Team) -> Layout:
    """On all ranks together: one under which every live model gets its batches alike."""
    if team.size == 1:
        return Layout()
    splits, given = find_splits(), declared(team)
    groups = [*splits.stages.values(), *(one for each in splits.tensors.values() for one in each)]
    partners = {*map(min, set(groups)), given.lowest_partner if given else team.rank}
    return Layout.joining(team.rank, team.exchange(partners))
