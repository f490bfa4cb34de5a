"""Optimizers, whose state follows each parameter's name and not its place in a list."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from steadyrun.checkpoint._memory import is_lazy
from steadyrun.checkpoint._reader import Into
from steadyrun.checkpoint._values import Place
from steadyrun.run._tracked import Tracked, shaped_for


class TrackedOptimizer(Tracked):
    kind = "optimizer"
    obj: Optimizer

    def __init__(
        self, name: str, obj: Optimizer, known: Callable[[], dict[str, torch.Tensor]]
    ) -> None:
        """`known` gives the tracked modules' parameters by name."""
        super().__init__(name, obj)
        self._known = known
        self._stored_order: list[torch.Tensor] = []

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.obj.param_groups for parameter in group["params"]]

    def notes(self) -> Any:
        names = {id(parameter): name for name, parameter in reversed(self._known().items())}
        return [
            [[names.get(id(p)), None if is_lazy(p) else list(p.shape)] for p in group["params"]]
            for group in self.obj.param_groups
        ]

    def prepare(self, outline: Any, notes: Any) -> None:
        known = self._known()
        for group in notes[len(self.obj.param_groups) :]:  # training added it, as in unfreezing
            held = set(map(id, self.parameters()))
            if all(name in known and id(known[name]) not in held for name, _ in group):
                self.obj.add_param_group({"params": [known[name] for name, _ in group]})
        now = self.notes()
        sizes = [[len(group) for group in groups] for groups in (notes, now)]
        if sizes[0] != sizes[1]:
            raise self.misfit([f"its groups had {sizes[0]} parameters, and now have {sizes[1]}"])

        self._stored_order, problems = [], []
        for number, (then, live) in enumerate(zip(notes, now, strict=True)):
            # Groups built from a set of names come in another order in every process.
            position = {name: index for index, (name, _) in enumerate(live)}
            by_name = None not in position and len(position) == len(live)
            for index, (name, shape) in enumerate(then):
                found = position.get(name) if by_name else index
                if found is None:
                    problems.append(f"{name or f'parameter {index}'} has left group {number}")
                    continue
                self._stored_order.append(self.obj.param_groups[number]["params"][found])
                if shape != live[found][1] and None not in (shape, live[found][1]):
                    problems.append(
                        f"{name or f'parameter {index} of group {number}'} had shape {shape}, and "
                        f"now has {live[found][1]}"
                    )
        if problems:
            raise self.misfit(problems)

    def destinations(self, notes: Any) -> Into:
        """A fresh optimizer has no state to show a layout, so its parameters do."""

        def into(place: Place, stored: torch.Tensor) -> torch.Tensor | None:
            index = place[2] if place[1:2] == ("state",) and len(place) > 2 else None
            if isinstance(index, int) and index < len(self._stored_order):
                return shaped_for(self._stored_order[index], stored)
            return None

        return into

    def set(self, stored: Any, notes: Any) -> None:
        if type(self.obj).state_dict is not Optimizer.state_dict:
            self.obj.load_state_dict(stored)
            return
        index = {id(parameter): i for i, parameter in enumerate(self._stored_order)}
        for group, live in zip(stored["param_groups"], self.obj.param_groups, strict=True):
            group["params"] = [index[id(parameter)] for parameter in live["params"]]
            if "param_names" in live:
                group["param_names"] = live["param_names"]
        self.obj.load_state_dict(stored)
        # torch casts all state to its parameter's dtype, which rounds fp32 moments of bf16 weights.
        for i, parameter in enumerate(self._stored_order):
            for key, value in stored["state"].get(i, {}).items():
                loaded = self.obj.state[parameter].get(key)
                if not isinstance(value, torch.Tensor):
                    self.obj.state[parameter][key] = value
                elif isinstance(loaded, torch.Tensor) and loaded.dtype != value.dtype:
                    self.obj.state[parameter][key] = value.to(loaded.device)
