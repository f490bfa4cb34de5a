"""What stands around a model in another library's trainer: its counters, callbacks and hooks."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from steadyrun._changes import UNSET
from steadyrun._data import GENERATORS, get_state, set_state
from steadyrun._nested import StateDict
from steadyrun._tracking._adapter import Adapter, Settings, Surroundings, named_values
from steadyrun._tracking._markers import Trainable
from steadyrun._tracking._marks import Marked, put_back
from steadyrun._tracking._stored import Stored


class Companion:
    """Tracks what training changes among the attributes of `owner`, and what a subclass adds."""

    follows_config = False  # see `Adapter`

    def __init__(self, owner: object = None, only: Collection[str] | None = None) -> None:
        self.owner, self._only = owner, only

    def attributes(self) -> StateDict:
        values = getattr(self.owner, "__dict__", {})
        return {
            key: value for key, value in values.items() if self._only is None or key in self._only
        }

    def set_attributes(self, values: StateDict) -> None:
        for key, value in values.items():
            holder, name = self.home_of(key)
            if value is UNSET:
                holder.pop(name, None)
            else:
                holder[name] = value

    def home_of(self, key: str) -> tuple[dict[str, object], str]:
        """The `vars` that hold an attribute, and its name in them."""
        return getattr(self.owner, "__dict__", {}), key

    def state_dict(self) -> Any:
        """What must be the same in every run of the script. `steadyrun check` compares it."""
        return {}

    def load_state_dict(self, state: Any) -> None: ...

    def is_setting(self, key: object) -> bool:
        """Whether it is the user's change if this entry of the state is built differently."""
        return False

    def notes(self) -> Any:
        """What may hold a clock or a path, or be this rank's own."""

    def load_notes(self, notes: Any) -> None: ...

    def parts(self, tracked: dict[str, object]) -> dict[str, object]:
        """Models and optimizers of its own, such as an average of the weights, to track as well."""
        objects = [obj.model if isinstance(obj, Trainable) else obj for obj in tracked.values()]
        modules = [obj for obj in objects if isinstance(obj, Module)]
        held = {id(p) for module in modules for p in module.parameters()}
        known = {*map(id, objects), *(id(m) for module in modules for m in module.modules())}
        parts: dict[str, object] = {}
        for key, value in self.attributes().items():
            if id(value) in known:
                continue
            known.add(id(value))
            if isinstance(value, (Optimizer, LRScheduler)) or (
                isinstance(value, Module) and held.isdisjoint(map(id, value.parameters()))
            ):
                parts[key] = value
        return parts


class CompanionAdapter(Adapter):
    adapts = Companion
    obj: Companion

    def __init__(self, name: str, obj: Companion, around: Surroundings) -> None:
        super().__init__(name, obj, around)
        self.follows_config = obj.follows_config
        self._built = Marked({})

    def settings(self) -> Settings:
        values = named_values(self.capture())
        return {place: v for place, v in values if place and self.obj.is_setting(place[0])}

    def may_hold_weights(self) -> bool:
        return False

    def note_as_built(self) -> None:
        self._built = Marked(self.obj.attributes())

    def notes(self) -> Any:
        changed, generators = {}, {}
        for key, value, is_storable in self._built.changes(self.obj.attributes()):
            if isinstance(value, GENERATORS):
                generators[key] = get_state(value)
            elif is_storable:
                changed[key] = value
        return {"attributes": changed, "generators": generators, "own": self.obj.notes()}

    def moved_attributes(self, notes: StateDict) -> set[str]:
        return set(notes["attributes"])

    def restore(self, stored: Stored) -> None:
        notes, live, built = stored.notes, self.obj.attributes(), self._built.values
        # Hooks that ran again, or steps that a rollback undoes, may have changed these.
        later = self.notes()["attributes"].keys() - notes["attributes"].keys()
        values = {key: self._built.original(key) if key in built else UNSET for key in later}
        for key, value in notes["attributes"].items():
            is_as_built = key in built and live.get(key) is built[key]
            values[key] = put_back(live[key], value) if is_as_built else value
        self.obj.set_attributes(values)
        for key, state in notes["generators"].items():
            if isinstance(live.get(key), GENERATORS):
                set_state(live[key], state)
        self.obj.load_state_dict(stored.read())
        self.obj.load_notes(notes["own"])
