"""ZeroRedundancyOptimizer, whose own `state_dict` would first gather everything on one rank.

Each rank stores the state of the parameters that it steps, under their places in the whole
optimizer. So any rank can find any parameter's state, also on another process count.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

from steadyrun._nested import StateDict
from steadyrun._tracking._adapter import Surroundings
from steadyrun._tracking._optimizers import OptimizerAdapter
from steadyrun._tracking._stored import Stored
from steadyrun.checkpoint import Reader
from steadyrun.errors import StateError


class ZeroAdapter(OptimizerAdapter):
    adapts = "torch.distributed.optim:ZeroRedundancyOptimizer"
    scope = "replica"

    def __init__(self, name: str, obj: Any, around: Surroundings) -> None:
        if not isinstance(getattr(obj, "optim", None), Optimizer):
            raise StateError(
                f"run.track({name}=...) got a ZeroRedundancyOptimizer with overlap_with_ddp=True, "
                "which skips its first steps in every process, so no resume could be exact. Leave "
                "that option out."
            )
        super().__init__(name, obj, around)
        self._ranks = torch.distributed.get_process_group_ranks(obj.process_group)

    def capture(self) -> StateDict:
        local = self.obj.optim.state
        state = {index: local[p] for index, p in enumerate(self.parameters()) if p in local}
        return {"state": state, "param_groups": Optimizer.state_dict(self.obj)["param_groups"]}

    def notes(self) -> StateDict:
        # No other optimizer may take over, since it would read the state of one rank alone.
        kind = f"ZeroRedundancyOptimizer({type(self.obj.optim).__name__})"
        return super().notes() | {"classes": [kind], "ranks": self._ranks}

    def _take_state(self, stored: Stored) -> None:
        local, into, manifest = self.obj.optim, self._destinations(), stored.reader.manifest
        state = stored.read(into)
        stepped = {parameter for group in local.param_groups for parameter in group["params"]}
        mine = {index: p for index, p in enumerate(self._stored_order) if p in stepped}
        found = {index: one for index, one in state["state"].items() if index in mine}
        for rank in stored.notes["ranks"]:
            if len(found) == len(mine):
                break
            reader = Reader(manifest, rank)
            for index in (reader.outline(self.name, "state").keys() & mine) - found.keys():
                place = self.name, "state", index
                found[index] = reader.read(*place, into=into, device=stored.device)
        local.state.clear()
        local.state.update({mine[index]: one for index, one in found.items()})
        for then, *live in zip(
            state["param_groups"], self.obj.param_groups, local.param_groups, strict=True
        ):
            for group in live:
                group.update({k: v for k, v in then.items() if k not in ("params", "param_names")})
