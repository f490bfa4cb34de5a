"""Modules: stored under clean names, and read straight into their own memory."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from steadyrun._changes import Change, refuse_unless_allowed
from steadyrun._format import Place
from steadyrun._nested import StateDict
from steadyrun._tensors import is_lazy
from steadyrun._tracking import _torchmetrics
from steadyrun._tracking._adapter import Adapter, Settings, Surroundings, Types, named_values
from steadyrun._tracking._attributes import Attributes
from steadyrun._tracking._buffers import Buffers, submodules
from steadyrun._tracking._stored import Stored
from steadyrun._tracking._trees import mismatch
from steadyrun.checkpoint import Into, PeftAdapter, cleaner, peft_adapter


class _Contents(NamedTuple):
    clean: Callable[[str], str]
    state: StateDict
    parameters: dict[str, torch.nn.Parameter]


class ModuleAdapter(Adapter):
    adapts: Types = torch.nn.Module
    kind = "module"
    scope = "replica"
    obj: torch.nn.Module

    def __init__(self, name: str, obj: torch.nn.Module, around: Surroundings) -> None:
        super().__init__(name, obj, around)
        self._built_flags: dict[str, list[str]] = {}
        self._peft: tuple[frozenset[str], PeftAdapter | None] | None = None
        self._buffers, self._attributes = Buffers(obj), Attributes(name, obj, around)
        self._held: list[_Contents] | None = None

    def note_as_built(self) -> None:
        self._built_flags = self._flags()
        self._buffers.note_as_built(self._whole_state())
        self._attributes.note_as_built()
        self._peft_adapter()  # AdaLoRA changes its config as it trains

    def capture(self) -> StateDict:
        return self._stored_state()

    def settings(self) -> Settings:
        return dict(named_values(self._stored_state()))

    def counts_on_one_side(self, place: Place) -> bool:
        return len(place) > 1  # within extra state; a new tensor is for `restore` to refuse

    def notes(self) -> StateDict:
        return {
            "flags": self._flags(),
            "as_built": self._built_flags,
            "replaced": self._buffers.replaced(self._whole_state()),
            "metrics": _torchmetrics.state(self.obj),
            "attributes": self._attributes.capture(),
            "peft": self._peft_adapter(),
            "not_parameters": sorted(self._stored_state().keys() - self.parameters().keys()),
        }

    def _peft_adapter(self) -> PeftAdapter | None:
        """For an export. PEFT is slow to ask, so it is asked again only if other weights train."""
        frozen = self._frozen()
        if self._peft is None or self._peft[0] != frozen:
            self._peft = frozen, peft_adapter(self.obj, self._whole_state())
        return self._peft[1]

    def may_hold_weights(self) -> bool:
        return True

    @contextmanager
    def held(self) -> Iterator[None]:
        """A save asks for the contents many times, and each walk takes milliseconds."""
        self._held = []
        try:
            yield
        finally:
            self._held = None

    def own_keys(self) -> Iterable[Hashable]:
        return map(self._contents().clean, dict(self.obj.named_buffers(remove_duplicate=False)))

    def frozen_keys(self) -> Iterable[Hashable]:
        return self._frozen()

    def trained(self) -> Iterable[Place]:
        return [(name,) for name, p in self.parameters().items() if p.requires_grad]

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        return self._contents().parameters if self._held is not None else _parameters(self.obj)

    def moved_attributes(self, notes: StateDict) -> set[str]:
        return Attributes.names_in(notes["attributes"])

    def check(self, stored: Stored) -> list[Change]:
        metrics = _torchmetrics.changes(self.name, self.obj, stored.notes["metrics"])
        if not stored.has_new_config:
            refuse_unless_allowed(metrics, stored.allowed, stored.reader.manifest.folder.parents[1])
        return metrics + self._attributes.check(stored)

    def restore(self, stored: Stored) -> None:
        notes = stored.notes
        _torchmetrics.rebuild_trackers(self.obj, notes["metrics"])
        self._prepare(stored.outline(), notes)
        self._load(stored.read(self._destinations()))
        self._attributes.restore(stored)
        if stored.own_notes is not None:
            metrics = stored.own_notes["metrics"]
            _torchmetrics.load(self.name, self.obj, metrics, stored.has_new_config)

        clean = cleaner(self.obj)
        in_eval, frozen = (self._flag_to_restore(stored, flag) for flag in ("eval", "frozen"))
        for name, module in self.obj.named_modules():
            module.training = clean(name) not in in_eval  # train() may change weights
        for name, parameter in self.parameters().items():
            if parameter.requires_grad == (name in frozen):
                parameter.requires_grad_(name not in frozen)

    def _whole_state(self) -> StateDict:
        return self._contents().state

    def _contents(self) -> _Contents:
        if self._held:
            return self._held[0]
        clean = cleaner(self.obj)
        state = {clean(key): value for key, value in self.obj.state_dict().items()}
        contents = _Contents(clean, state, _parameters(self.obj))  # only now has FSDP resharded
        if self._held is not None:
            self._held.append(contents)
        return contents

    def _stored_state(self) -> StateDict:
        return self._whole_state()

    def _prepare(self, outline: StateDict, notes: StateDict) -> None:
        self._buffers.prepare(outline, self._whole_state(), notes["replaced"])
        live, parameters = self._stored_state(), self.parameters()
        problems = [f"{key} is not in the checkpoint" for key in live if key not in outline]
        problems += [f"{key} is only in the checkpoint" for key in outline if key not in live]
        # Buffers are left to load_state_dict: some modules resize theirs as they load.
        for key in live.keys() & outline.keys() & parameters.keys():
            if not (is_lazy(live[key]) or is_lazy(outline[key])):
                problems.append(mismatch((key,), outline[key], live[key]) or "")
        if problems := sorted(filter(None, problems)):
            raise self.misfit(problems)

    def _destinations(self) -> Into:
        live = self._whole_state()

        def into(place: Place, stored: torch.Tensor) -> torch.Tensor | None:
            tensor = live.get(str(place[1])) if len(place) == 2 else None
            if tensor is not None and self._buffers.replaces(str(place[1])):
                return self._buffers.room(str(place[1]), stored, live)
            if not isinstance(tensor, torch.Tensor) or is_lazy(tensor):
                return None
            fits = not str(place[1]).endswith("_extra_state") and not mismatch((), stored, tensor)
            return tensor if fits else None

        return into

    def _load(self, stored: StateDict) -> None:
        clean = cleaner(self.obj)
        self._buffers.replace(stored)
        state = OrderedDict(live := self.obj.state_dict())
        vars(state).update(getattr(live, "__dict__", {}))  # the layers' versions
        state.update({key: stored[clean(key)] for key in live if clean(key) in stored})
        self.obj.load_state_dict(state)  # for its hooks; a tensor is not copied onto itself

    def _flags(self) -> dict[str, list[str]]:
        in_eval = [name for name, module in submodules(self.obj).items() if not module.training]
        return {"eval": in_eval, "frozen": sorted(self._frozen())}

    def _flag_to_restore(self, stored: Stored, flag: str) -> frozenset[str]:
        """With another config, what training did not touch follows the script."""
        then = frozenset(stored.notes["flags"][flag])
        if not stored.has_new_config:
            return then
        by_training = then ^ set(stored.notes["as_built"][flag])
        return (then & by_training) | (frozenset(self._built_flags[flag]) - by_training)

    def _frozen(self) -> frozenset[str]:
        return frozenset(name for name, p in self.parameters().items() if not p.requires_grad)


def _parameters(module: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    clean = cleaner(module)
    return {clean(name): p for name, p in module.named_parameters(remove_duplicate=False)}
