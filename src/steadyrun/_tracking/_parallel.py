"""What the tracked models say about the ranks: which of them compute one copy together."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from steadyrun._tensors import fingerprint
from steadyrun._tracking._adapter import Adapter
from steadyrun._tracking._modules import ModuleAdapter
from steadyrun._tracking._optimizers import OptimizerAdapter
from steadyrun.dist import Layout, Team, ddp_groups, find_splits
from steadyrun.errors import UsageError

_REPAIR = "Name the ranks that get different batches, as in Run(..., data_mesh=mesh['dp'])"


class Spread:
    """Make it on all ranks together, once they are known to track the same names."""

    def __init__(self, team: Team, adapters: Collection[Adapter]) -> None:
        self._team = team
        modules = [adapter for adapter in adapters if isinstance(adapter, ModuleAdapter)]
        self._modules = [adapter.obj for adapter in modules]
        self._names: dict[torch.Tensor, str] = {}
        for adapter in adapters:
            if isinstance(adapter, OptimizerAdapter):
                self._names |= dict.fromkeys(adapter.parameters(), f"A parameter of {adapter.name}")
        for adapter in modules:
            self._names |= {p: f"{adapter.name}.{key}" for key, p in adapter.parameters().items()}
        own = {adapter.name for adapter in adapters if adapter.scope == "rank"}
        shared = (adapter for adapter in modules if adapter.name not in own)
        layers = {f"{adapter.name}.{key}" for adapter in shared for key in adapter.parameters()}

        splits = find_splits(self._modules)
        self._split = {p: groups for p, groups in splits.tensors.items() if p in self._names}
        self._by_fsdp = {one for p in self._names for one in splits.averaged.get(p, ())}
        self._pipelines = {
            stage: ranks
            for stage, ranks in splits.stages.items()
            if any(parameter in self._names for parameter in stage.submod.parameters())
        }
        by_tensors = {min(one) for one in set().union(*self._split.values())}
        odd = min(layers ^ team.on_leader(lambda: layers), default=None)
        views = team.exchange((by_tensors, set(map(min, self._pipelines.values())), odd))
        self._by_tensors, self._by_stages, self._odd_layers = zip(*views, strict=True)

    @property
    def stages(self) -> list[Any]:
        return list(self._pipelines)

    @property
    def has_other_layers(self) -> bool:
        """Whether a tracked module has other parameters on some ranks than on rank 0."""
        return any(self._odd_layers)

    def layout(self, given: Layout | None, *, deals: bool) -> Layout:
        """On all ranks together. `deals` says that the run is to share out a loader's batches."""
        if given is not None:
            for rank, partners in enumerate(self._by_stages):
                if other := [one for one in partners if given.shares[one] != given.shares[rank]]:
                    raise UsageError(
                        f"data_mesh gives ranks {other[0]} and {rank} different batches, but they "
                        f"are stages of one pipeline. {_REPAIR}, or leave it out."
                    )
            return given
        partners = list(map(set.union, self._by_tensors, self._by_stages))
        seen = Layout.joining(self._team.rank, partners)
        if seen.is_split or (self.has_other_layers and deals):
            averaging = self._by_fsdp | ddp_groups(self._modules, self._names)
            others = self._team.on_all(lambda: self._averaging_with(seen, averaging))
            linked = Layout.joining(self._team.rank, list(map(set.union, partners, others)))
            if deals:
                self._refuse_unexplained_layers(linked)
        return seen

    def _averaging_with(self, seen: Layout, averaging: set[frozenset[int]]) -> set[int]:
        partners = set(seen.groups[seen.share]) - {seen.rank}
        if both := partners & set().union(*averaging):
            name = next((self._names[p] for p in self._split), "A pipeline")
            raise UsageError(
                f"{name} is split between ranks {seen.rank} and {min(both)}, over which DDP or "
                "FSDP also averages gradients. Under tensor parallelism they need the same batch, "
                f"and under expert parallelism each its own. {_REPAIR}."
            )
        return set(map(min, averaging))

    def _refuse_unexplained_layers(self, linked: Layout) -> None:
        for rank, layer in enumerate(self._odd_layers):
            if layer and linked.shares[rank] != linked.shares[0]:
                raise UsageError(
                    f"Only one of ranks 0 and {rank} has {layer}. The stages of a pipeline need "
                    "the same batch, and experts each their own, and nothing shows which these "
                    f"are. {_REPAIR}; for all ranks, that is torch.distributed.group.WORLD."
                )

    def drifted_apart(self, layout: Layout) -> str | None:
        """On all ranks together: a parameter that tensor-parallel ranks should hold alike."""
        whole = {name: fingerprint(p) for p, name in self._names.items() if p not in self._split}
        views = self._team.exchange(whole)
        for rank, partners in enumerate(self._by_tensors):
            for other in (one for one in partners if layout.shares[one] == layout.shares[rank]):
                for name, mark in views[rank].items():
                    if views[other].get(name, mark) != mark:
                        return name
        return None
