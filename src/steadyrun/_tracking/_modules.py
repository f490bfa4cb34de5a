"""Modules: stored under clean names, and read straight into their own memory."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from steadyrun._format import Place
from steadyrun._tensors import is_lazy
from steadyrun._tracking import _torchmetrics
from steadyrun._tracking._buffers import Buffers
from steadyrun._tracking._tracked import Tracked, mismatch
from steadyrun.checkpoint import Into, cleaner


class TrackedModule(Tracked):
    kind = "module"
    obj: torch.nn.Module

    def __init__(self, name: str, obj: torch.nn.Module) -> None:
        super().__init__(name, obj)
        self._as_built: dict[str, list[str]] = {}
        self._buffers = Buffers(obj)
        self.follows_script = False  # the config has changed, so the script may mean other flags

    def note_as_built(self) -> None:
        self._as_built = self._flags()
        self._buffers.note_as_built(TrackedModule.get(self))

    def get(self) -> dict[str, Any]:
        clean = cleaner(self.obj)
        return {clean(key): value for key, value in self.obj.state_dict().items()}

    def notes(self) -> Any:
        return {
            "flags": self._flags(),
            "as_built": self._as_built,
            "replaced": self._buffers.replaced(TrackedModule.get(self)),
            "metrics": _torchmetrics.state(self.obj),
        }

    def _flags(self) -> dict[str, list[str]]:
        clean = cleaner(self.obj)
        # A wrapper and its child share a name, and the child, which comes later, counts.
        modes = {clean(name): module.training for name, module in self.obj.named_modules()}
        in_eval = [name for name, training in modes.items() if not training]
        return {"eval": in_eval, "frozen": sorted(self._frozen())}

    def own_keys(self) -> Iterable[Hashable]:
        return map(cleaner(self.obj), dict(self.obj.named_buffers(remove_duplicate=False)))

    def frozen_keys(self) -> Iterable[Hashable]:
        return self._frozen()

    def prepare(self, outline: dict[str, Any], notes: Any) -> None:
        self._buffers.prepare(outline, TrackedModule.get(self), notes["replaced"])
        live, parameters = self.get(), self.parameters()
        problems = [f"{key} is not in the checkpoint" for key in live if key not in outline]
        problems += [f"{key} is only in the checkpoint" for key in outline if key not in live]
        # Buffers are left to load_state_dict: some modules resize theirs as they load.
        for key in live.keys() & outline.keys() & parameters.keys():
            if not (is_lazy(live[key]) or is_lazy(outline[key])):
                problems.append(mismatch((key,), outline[key], live[key]) or "")
        if problems := sorted(filter(None, problems)):
            raise self.misfit(problems)

    def destinations(self, notes: Any) -> Into:
        live = TrackedModule.get(self)

        def into(place: Place, stored: torch.Tensor) -> torch.Tensor | None:
            tensor = live.get(str(place[1])) if len(place) == 2 else None
            if tensor is not None and self._buffers.replaces(str(place[1])):
                return self._buffers.room(str(place[1]), stored, live)
            if not isinstance(tensor, torch.Tensor) or is_lazy(tensor):
                return None
            fits = not str(place[1]).endswith("_extra_state") and not mismatch((), stored, tensor)
            return tensor if fits else None

        return into

    def set(self, stored: dict[str, Any], notes: Any) -> None:
        clean = cleaner(self.obj)
        self._buffers.replace(stored)
        state = OrderedDict(live := self.obj.state_dict())
        vars(state).update(getattr(live, "__dict__", {}))  # the layers' versions
        state.update({key: stored[clean(key)] for key in live if clean(key) in stored})
        self.obj.load_state_dict(state)  # for its hooks; a tensor is not copied onto itself
        _torchmetrics.load(self.name, self.obj, notes["metrics"], self.follows_script)

        in_eval, frozen = (self._flag_to_restore(notes, flag) for flag in ("eval", "frozen"))
        for name, module in self.obj.named_modules():
            module.training = clean(name) not in in_eval
        for name, parameter in self.parameters().items():
            if parameter.requires_grad == (name in frozen):
                parameter.requires_grad_(name not in frozen)

    def _flag_to_restore(self, notes: Any, flag: str) -> frozenset[str]:
        stored = frozenset(notes["flags"][flag])
        if not self.follows_script:
            return stored
        by_training = stored ^ set(notes["as_built"][flag])
        return (stored & by_training) | (frozenset(self._as_built[flag]) - by_training)

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        clean = cleaner(self.obj)
        return {clean(name): p for name, p in self.obj.named_parameters(remove_duplicate=False)}

    def _frozen(self) -> frozenset[str]:
        return frozenset(name for name, p in self.parameters().items() if not p.requires_grad)


class TrackedTrainable(TrackedModule):
    kind = "trainable"

    def __init__(self, name: str, obj: torch.nn.Module) -> None:
        super().__init__(name, obj)
        # A parameter that has trained stays in the checkpoint, even if it is frozen later.
        self._untouched = self._frozen()

    def get(self) -> dict[str, Any]:
        self._untouched &= self._frozen()
        return {key: value for key, value in super().get().items() if key not in self._untouched}

    def prepare(self, outline: dict[str, Any], notes: Any) -> None:
        self._untouched -= outline.keys()
        frozen_then = set(notes["flags"]["frozen"])
        now_training = {key: value for key, value in self.get().items() if key in frozen_then}
        super().prepare(now_training | outline, notes)
