"""Buffers that training replaces, as in `self.mean = 0.9 * self.mean + 0.1 * x`.

The one that the script built may have another dtype or shape, or share its memory with anything,
so a resume replaces it too. All others are filled in place.
"""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from steadyrun._nested import StateDict
from steadyrun._tensors import is_lazy, is_sharded
from steadyrun._tracking._trees import shaped_for
from steadyrun.checkpoint import cleaner

# For each buffer: its dtype and shape as built, and whether it is still the same object.
Replaced = dict[str, tuple[str | None, bool]]


class _Built(NamedTuple):
    form: str | None
    tensor: weakref.ref[object]
    memory: weakref.ref[object]


class Buffers:
    """`state` is always the module's present one, under clean names."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._owners: dict[str, torch.nn.Module] = {}
        self._built: dict[str, _Built] = {}
        self._to_replace: dict[str, bool] = {}  # whether only its `.data`
        self._tied_to: dict[str, str] = {}

    def note_as_built(self, state: StateDict) -> None:
        self._owners = submodules(self._module)
        self._built = {
            key: _Built(_form(buffer), weakref.ref(buffer), weakref.ref(_memory(buffer)))
            for key, buffer in self._present(state).items()
        }

    def replaced(self, state: StateDict) -> Replaced:
        present = self._present(state)
        found: Replaced = {key: (None, False) for key in present if key not in self._built}
        for key, (form, tensor, memory) in self._built.items():
            if (now := present.get(key)) is None:
                if self._is_none(key):
                    found[key] = form, False
            elif form and (_form(now) != form or _memory(now) is not memory()):
                found[key] = form, now is tensor()
        return found

    def prepare(self, outline: StateDict, state: StateDict, replaced: Replaced) -> None:
        self._owners = submodules(self._module)  # an earlier object's restore may have added some
        present = self._present(state)
        # One that the script now builds in another form is the user's change, and has to fit.
        self._to_replace = {
            key: is_same
            for key, (form, is_same) in replaced.items()
            if key in present and form in (None, self._built_form(key))
        }
        for key in self._to_replace.keys() - outline.keys():
            setattr(*self._home(key), None)
            del self._to_replace[key]
        device = next((p.device for p in self._module.parameters()), "meta")
        for key in [key for key in outline if key not in state and torch.is_tensor(outline[key])]:
            is_new = key in replaced and replaced[key][0] is None
            if is_new or self._is_none(key):
                # It may be a parameter, such as the bias of bias=False, or its module may be gone.
                with suppress(KeyError, AttributeError):
                    owner, name = self._home(key)
                    owner.register_buffer(name, torch.empty(0, device=device))
                    self._to_replace[key] = False
        # In an outline, tensors that shared their memory are one object.
        kept = {id(value): key for key, value in outline.items() if key not in self._to_replace}
        tied = (key for key in self._to_replace if id(outline[key]) in kept)
        self._tied_to = {key: kept[id(outline[key])] for key in tied}

    def _built_form(self, key: str) -> str | None:
        return self._built[key].form if key in self._built else None

    def replaces(self, key: str) -> bool:
        return key in self._to_replace

    def room(self, key: str, stored: torch.Tensor, state: StateDict) -> torch.Tensor | None:
        other: torch.Tensor | None = state.get(self._tied_to.get(key, ""))
        if other is not None and _form(other) == _form(stored):
            return other
        if is_sharded(live := state[key]):
            return shaped_for(live, stored)
        return None if live.is_meta else torch.empty_like(stored, device=live.device)

    def replace(self, stored: StateDict) -> None:
        for key, is_same in self._to_replace.items():
            owner, name = self._home(key)
            if is_same:  # the script may know it by another name
                getattr(owner, name).data = stored[key]
            else:
                setattr(owner, name, stored[key])

    def _present(self, state: StateDict) -> dict[str, torch.Tensor]:
        """Those that are stored as they are: a hook may rename or convert one."""
        clean = cleaner(self._module)
        named = {clean(name): b for name, b in self._module.named_buffers(remove_duplicate=False)}
        return {
            key: b for key, b in named.items() if key in state and _form(state[key]) == _form(b)
        }

    def _home(self, key: str) -> tuple[Any, str]:
        path, _, name = key.rpartition(".")
        return self._owners.get(path), name

    def _is_none(self, key: str) -> bool:
        owner, name = self._home(key)
        return getattr(owner, name, False) is None


def submodules(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """By clean name. A wrapper and its child share one, and the child, coming later, counts."""
    clean = cleaner(module)
    return {clean(name): child for name, child in module.named_modules(remove_duplicate=False)}


def _form(value: Any) -> str | None:
    has_one = torch.is_tensor(value) and not is_lazy(value)
    return f"{value.dtype} {list(value.shape)}" if has_one else None


def _memory(buffer: torch.Tensor) -> object:
    is_plain = type(buffer) is torch.Tensor and buffer.layout == torch.strided
    return buffer.untyped_storage() if is_plain else buffer
