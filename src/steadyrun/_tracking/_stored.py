"""One tracked object's share of a checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from steadyrun._changes import UNSET, Change, is_allowed
from steadyrun._format import Place, Shared
from steadyrun._tracking._trees import find, is_record, put
from steadyrun.checkpoint import Into, Reader

# Our own entries in a checkpoint's state, beside the user's names.
NOTES, EXTRAS, GRADIENTS, DATA, DDP = (
    f"steadyrun.{name}" for name in ("notes", "extras", "gradients", "data", "ddp")
)


@dataclass
class Stored:
    reader: Reader
    shared: Shared  # among all the objects that this reader restores
    name: str
    notes: Any
    own_notes: Any  # on another process count, `notes` may be rank 0's; a new rank has none
    device: torch.device
    causes: list[Change]  # the changes accepted so far, to the config and to `run.*`
    allowed: list[str]
    edits: dict[Place, Any] = field(default_factory=dict)  # new settings, which `read` puts in
    stays: list[Change] = field(default_factory=list)  # state that is built differently now

    @property
    def has_new_config(self) -> bool:
        return any(not cause.name.startswith("run.") for cause in self.causes)

    @cached_property
    def sections(self) -> set[str]:
        """The config's top-level keys, then and now."""
        return {*self.reader.manifest.run.config, *(c.name.split(".")[0] for c in self.causes)}

    def is_named(self, name: str) -> bool:
        """Whether `allow_change` speaks of this part of the state.

        `"*"` does not, nor does `"model"` or `"model.*"` where the config has such a section.
        """
        own = [p for p in self.allowed if f"{p}.".startswith(f"{self.name}.")]
        return name in own or (self.name not in self.sections and is_allowed(name, own))

    def outline(self) -> Any:
        """The state with meta tensors. It reads no file."""
        return self.reader.outline(self.name)

    def read(self, into: Into | None = None) -> Any:
        state = self.reader.read(self.name, into=into, device=self.device, shared=self.shared)
        for place, value in self.edits.items():
            state = _edited(state, place, copy.deepcopy(value))
        return state

    def read_extras(self, into: Into) -> dict[Hashable, torch.Tensor]:
        has_some = self.name in self.reader.outline(EXTRAS)
        return self.reader.read(EXTRAS, self.name, into=into) if has_some else {}


def _edited(tree: Any, place: Place, value: Any) -> object:
    if not place:
        is_rate = torch.is_tensor(tree) and tree.numel() == 1 and type(value) in (int, float)
        return torch.full_like(tree, value) if is_rate else value
    key, item = place[0], find(tree, place[:1], UNSET)
    if item is UNSET and not isinstance(tree, dict):
        if value is UNSET:
            return tree
        if isinstance(tree, list) and key == len(tree):
            tree.append(UNSET)
        elif not is_record(tree):
            tree = {}
    item = _edited(item, place[1:], value)
    if item is not UNSET:
        put(tree, key, item)
    elif isinstance(tree, dict):
        tree.pop(key, None)
    return tree
