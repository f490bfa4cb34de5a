"""Optimizers, whose state follows each parameter's name and not its place in a list."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.optim import Optimizer

from steadyrun._format import Place
from steadyrun._tensors import is_lazy
from steadyrun._tracking._tracked import Tracked, find, mismatch, shaped_for
from steadyrun.checkpoint import Into
from steadyrun.errors import ChangeError

# Options whose state torch makes only in a parameter's first step.
_STATE_OF_OPTIONS = [
    (torch.optim.Adam, "amsgrad", "max_exp_avg_sq"),
    (torch.optim.RMSprop, "centered", "grad_avg"),
    (torch.optim.RMSprop, "momentum", "momentum_buffer"),
]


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
        self._built_strides: dict[int, list[int] | None] = {}
        self._in_new_layout: set[int] = set()

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.obj.param_groups for parameter in group["params"]]

    def note_as_built(self) -> None:
        parameters = [*self.parameters(), *self._known().values()]
        self._built_strides = {id(p): _strides(p) for p in parameters}

    def notes(self) -> Any:
        classes = [kind for kind in type(self.obj).__mro__ if issubclass(kind, Optimizer)]
        return {
            "classes": [kind.__name__ for kind in classes[:-1] or classes],
            "groups": self._groups(),
            "strides": [self._built_strides.get(id(p)) for p in self.parameters()],
        }

    def _groups(self) -> Any:
        names = {id(parameter): name for name, parameter in reversed(self._known().items())}
        return [
            [[names.get(id(p)), None if is_lazy(p) else list(p.shape)] for p in group["params"]]
            for group in self.obj.param_groups
        ]

    def prepare(self, outline: Any, notes: Any) -> None:
        then, now = notes["classes"], self.notes()["classes"]
        if set(then).isdisjoint(now):  # a class may take over from a relative, as AdamW from Adam
            raise self._cannot_take_over(f"was {then[0]}, and now is {now[0]}")
        self._match_parameters(notes["groups"])
        pairs = zip(self._stored_order, notes["strides"], strict=True)
        self._in_new_layout = {id(p) for p, old in pairs if old != self._built_strides.get(id(p))}

    def _cannot_take_over(self, change: str) -> ChangeError:
        return ChangeError(
            f"{self.name} {change}, so it cannot go on from the checkpoint's state. Build it as "
            "before to resume, or use a new folder and take over the weights with "
            "sr.load_weights(old_run, model)."
        )

    def _match_parameters(self, notes: Any) -> None:
        known = self._known()
        for group in notes[len(self.obj.param_groups) :]:  # training added it, as in unfreezing
            held = set(map(id, self.parameters()))
            if all(name in known and id(known[name]) not in held for name, _ in group):
                self.obj.add_param_group({"params": [known[name] for name, _ in group]})
        now = self._groups()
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
        """State that is there already is filled in place, since a CUDA graph may have captured it.

        A fresh optimizer has none to show a layout, so its parameters do.
        """
        held = [value for state in self.obj.state.values() for value in state.values()]
        owners = Counter(map(_address, [*held, *self.parameters()]))

        def into(place: Place, stored: torch.Tensor) -> torch.Tensor | None:
            index = place[2] if place[1:2] == ("state",) and len(place) > 2 else None
            if not isinstance(index, int) or index >= len(self._stored_order):
                return None
            parameter = self._stored_order[index]
            live = find(self.obj.state.get(parameter), place[3:])
            if _address(live) and owners[_address(live)] == 1 and not mismatch((), stored, live):
                return cast("torch.Tensor", live)
            return shaped_for(parameter, stored, its_layout=id(parameter) in self._in_new_layout)

        return into

    def set(self, stored: Any, notes: Any) -> None:
        if type(self.obj).state_dict is not Optimizer.state_dict:
            self._load(stored)
            return
        index = {id(parameter): i for i, parameter in enumerate(self._stored_order)}
        for group, live in zip(stored["param_groups"], self.obj.param_groups, strict=True):
            group["params"] = [index[id(parameter)] for parameter in live["params"]]
            if "param_names" in live:
                group["param_names"] = live["param_names"]
        self._check_options(stored)
        self._load(stored)
        # torch casts all state to its parameter's dtype, which rounds fp32 moments of bf16 weights.
        for i, parameter in enumerate(self._stored_order):
            for key, value in stored["state"].get(i, {}).items():
                loaded = self.obj.state[parameter].get(key)
                if not isinstance(value, torch.Tensor):
                    self.obj.state[parameter][key] = value
                elif isinstance(loaded, torch.Tensor) and loaded.dtype != value.dtype:
                    self.obj.state[parameter][key] = value.to(loaded.device)

    def _check_options(self, stored: Any) -> None:
        for kind, option, key in _STATE_OF_OPTIONS:
            groups = [group for group in stored["param_groups"] if group.get(option)]
            states = (stored["state"].get(i) for group in groups for i in group["params"])
            if isinstance(self.obj, kind) and any(state and key not in state for state in states):
                raise self._cannot_take_over(f"had {option} off, and now has it on")

    def _load(self, stored: Any) -> None:
        """torch would replace the groups, though the script may go on to write to the old ones."""
        groups = self.obj.param_groups
        self.obj.load_state_dict(stored)
        loaded = self.obj.param_groups
        if len(loaded) != len(groups):
            return
        pairs = [(old, dict(new)) for old, new in zip(groups, loaded, strict=True)]
        rates = [(old, new) for old, new in pairs if _are_alike(old.get("lr"), new.get("lr"))]
        for old, new in rates:
            old["lr"].detach().copy_(new["lr"])
        for old, new in rates:
            if torch.equal(old["lr"].cpu(), new["lr"].cpu()):  # groups may have shared one at first
                new["lr"] = old["lr"]
        for old, new in pairs:
            old.clear()
            old.update(new)
        loaded[:] = groups


def _address(value: Any) -> int | None:
    """Of a plain tensor's storage."""
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if is_plain else None


def _strides(parameter: torch.Tensor) -> list[int] | None:
    """None for the usual ones."""
    is_usual = is_lazy(parameter) or parameter.layout != torch.strided or parameter.is_contiguous()
    return None if is_usual else list(parameter.stride())


def _are_alike(a: Any, b: Any) -> bool:
    return torch.is_tensor(a) and torch.is_tensor(b) and not mismatch((), a, b)
