"""The named objects that a checkpoint holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from steadyrun import console
from steadyrun._changes import Change
from steadyrun._collector import without_collections
from steadyrun._format import Place
from steadyrun._nested import StateDict
from steadyrun._tensors import Snapshot, take_snapshot
from steadyrun._tracking import _accelerate, _gradients, _ranks
from steadyrun._tracking._adapter import Adapter, Surroundings
from steadyrun._tracking._as_built import AsBuilt
from steadyrun._tracking._companions import CompanionAdapter
from steadyrun._tracking._containers import ContainerAdapter
from steadyrun._tracking._gymnasium import EnvironmentAdapter
from steadyrun._tracking._markers import PerRank
from steadyrun._tracking._modules import ModuleAdapter
from steadyrun._tracking._optimizers import OptimizerAdapter
from steadyrun._tracking._parallel import Spread
from steadyrun._tracking._restore import Restore
from steadyrun._tracking._schedulers import SchedulerAdapter
from steadyrun._tracking._secrets import hidden_in
from steadyrun._tracking._small_kinds import EMAAdapter, GeneratorAdapter, ScalerAdapter
from steadyrun._tracking._stored import EXTRAS, GRADIENTS, NOTES
from steadyrun._tracking._trainable import TrainableAdapter
from steadyrun._tracking._zero import ZeroAdapter
from steadyrun.checkpoint import Reader
from steadyrun.dist import Team
from steadyrun.errors import ChangeError, StateError, UsageError

# The first that accepts an object adapts it.
_ADAPTERS: list[type[Adapter]] = [
    _accelerate.AcceleratorAdapter,
    _accelerate.AcceleratedOptimizerAdapter,
    _accelerate.AcceleratedSchedulerAdapter,
    CompanionAdapter,
    EnvironmentAdapter,
    TrainableAdapter,
    ModuleAdapter,
    ZeroAdapter,
    OptimizerAdapter,
    SchedulerAdapter,
    ScalerAdapter,
    EMAAdapter,
    GeneratorAdapter,
    Adapter,
    ContainerAdapter,
]


class Registry:
    def __init__(self, team: Team, device: torch.device, current_step: Callable[[], int]) -> None:
        self._team, self._device = team, device
        self._around = Surroundings(self._module_parameters, current_step, self._is_tracked)
        self._objects: dict[str, Adapter] = {}
        self._as_built: dict[str, AsBuilt] = {}
        self._warned: set[str] = set()
        self.has_parts = False  # no rank's state stands for that of the others

    @without_collections()
    def add(self, name: str, obj: object) -> None:
        """Between loops, a name that an earlier loop has seen may be given to another object."""
        old = self._objects.get(name)
        if (old and name not in self._as_built) or name.startswith("steadyrun.") or name == "$":
            raise UsageError(
                f"The name {name!r} is taken. Track each object once, by its own name."
            )
        new = self._adapt(name, obj.obj if isinstance(obj, PerRank) else obj)
        if isinstance(obj, PerRank):
            new.scope = "rank"
        _check_storable(new)
        if old is not None:
            is_same = old.obj is new.obj and (old.kind, old.scope) == (new.kind, new.scope)
            if is_same and isinstance(old, ModuleAdapter):  # it knows what has trained so far
                return
            old.close()
            del self._as_built[name]
        self._objects[name] = new

    def _adapt(self, name: str, obj: object) -> Adapter:
        for kind in _ADAPTERS:
            if kind.accepts(obj):
                return kind(name, obj, self._around)
        raise StateError(
            f"run.track({name}=...) got a {type(obj).__name__}, which has no state_dict() and "
            "load_state_dict(), and cannot be restored in place. Keep it in a dict and track "
            "that, or use sr.state(get, set)."
        )

    def holds(self, obj: object) -> bool:
        return any(adapter.obj is obj for adapter in self._objects.values())

    def _is_tracked(self, obj: object) -> bool:
        """Also within a library's wrapper."""
        state = getattr(obj, "state", None) if isinstance(obj, torch.optim.Optimizer) else None
        cores = [adapter.core for adapter in self._objects.values()]
        is_wrapper = state is not None and any(
            state is getattr(a.core, "state", None) for a in self._optimizers()
        )
        return is_wrapper or self.holds(obj) or any(core is obj for core in cores)

    def objects(self) -> dict[str, Any]:
        return {name: adapter.obj for name, adapter in self._objects.items()}

    @contextmanager
    def captured(self, names: list[str]) -> Iterator[StateDict]:
        """These objects' live state. It is valid only inside the block."""
        with self._held():
            yield {name: self._objects[name].capture() for name in names}

    def kinds(self) -> dict[str, str]:
        return {name: adapter.kind for name, adapter in self._objects.items()}

    def modules(self) -> list[torch.nn.Module]:
        return [a.obj for a in self._objects.values() if isinstance(a, ModuleAdapter)]

    def _optimizers(self) -> list[OptimizerAdapter]:
        return [a for a in self._objects.values() if isinstance(a, OptimizerAdapter)]

    def _module_parameters(self) -> dict[str, torch.Tensor]:
        modules = (a for a in self._objects.values() if isinstance(a, ModuleAdapter))
        return {f"{a.name}.{key}": p for a in modules for key, p in a.parameters().items()}

    def per_rank(self) -> list[str]:
        return [name for name, adapter in self._objects.items() if adapter.scope == "rank"]

    def optimized(self) -> list[torch.Tensor]:
        return [parameter for adapter in self._optimizers() for parameter in adapter.parameters()]

    def trained_parameters(self) -> dict[str, torch.Tensor]:
        """Those of the optimizers, by name; or with a hand-written update, the modules'."""
        known = {id(p): (name, p) for name, p in reversed(self._module_parameters().items())}
        if not self._optimizers():
            return dict(reversed(known.values()))
        return dict(
            known.get(id(parameter), (f"{adapter.name}[{index}]", parameter))
            for adapter in self._optimizers()
            for index, parameter in enumerate(adapter.parameters())
        )

    def _all_parameters(self) -> dict[str, torch.Tensor]:
        """A gradient that no optimizer clears still counts in a clipping, or in a later phase."""
        found = {id(p): (name, p) for name, p in self.trained_parameters().items()}
        for name, parameter in self._module_parameters().items():
            found.setdefault(id(parameter), (name, parameter))
        return dict(found.values())

    @without_collections()
    def note_as_built(self, unchanged: Reader | None = None) -> None:
        """On all ranks, as a loop is entered. An object is noted when it is first seen here.

        `unchanged` is the checkpoint that is restored next, if no change is made or allowed.
        """
        self._complete()
        for name, adapter in self._objects.items():
            if name not in self._as_built:
                _check_storable(adapter)  # the script may have added to it since
                adapter.note_as_built()
                self._as_built[name] = AsBuilt(adapter, _by_sample(unchanged, name))
            adapter.enter_loop()

    def spread(self) -> Spread:
        """On all ranks: how the tracked models are spread over them."""
        self._complete()
        return Spread(self._team, self._objects.values())

    def _complete(self) -> None:
        for adapter in list(self._objects.values()):
            for key, part in adapter.parts().items():
                if not self._covers(part):
                    self.add(f"{adapter.name}.{key}", part)
        _ranks.check_same_names(self._team, self._objects.values())

    def spare_the_steps(self) -> None:
        """Now and then, between two steps: drop the hooks that have shown what they can."""
        for adapter in self._optimizers():
            adapter.applied.rest_if_cleared()

    def end_phase(self) -> None:
        for built in self._as_built.values():
            built.end_phase()

    def begin_phase(self, unchanged: Reader | None = None) -> None:
        for built in self._as_built.values():
            built.begin_phase()
        self.note_as_built(unchanged)

    def _covers(self, part: object) -> bool:
        """Whether it is tracked already, perhaps with or without a wrapper."""
        if isinstance(part, torch.nn.Module) and (own := set(map(id, part.parameters()))):
            return own <= set(map(id, self._module_parameters().values()))
        core = self._adapt("part", part).core
        return any(adapter.core is core for adapter in self._objects.values())

    def weights(self) -> StateDict:
        """The live state of the objects that `sr.load_weights` reads."""
        adapters = self._objects.values()
        is_swapped = any(isinstance(a, EMAAdapter) and a.obj.is_applied for a in adapters)
        with self._held():
            state = {a.name: a.capture() for a in adapters if a.may_hold_weights()}
            if is_swapped:  # the average is about to overwrite these tensors again
                for name in (a.name for a in adapters if isinstance(a, ModuleAdapter)):
                    items = state[name].items()
                    state[name] = {k: v.clone() if torch.is_tensor(v) else v for k, v in items}
        return state

    @contextmanager
    def _held(self) -> Iterator[None]:
        with without_collections(), ExitStack() as held:
            for adapter in self._objects.values():
                held.enter_context(adapter.held())
            yield

    @contextmanager
    def snapshot(self, ours: StateDict, prefix: str = "") -> Iterator[Snapshot]:
        """The present state under `prefix`, with `ours` beside it. Valid only inside the block."""
        objects = self._objects
        with self._held():
            state = {name: adapter.capture() for name, adapter in objects.items()} | ours
            state[EXTRAS] = {n: extras for n, a in objects.items() if (extras := a.extra_tensors())}
            state[NOTES] = {
                name: {
                    "notes": a.notes(),
                    "as_built": self._as_built[name].in_force,
                    "by_sample": self._as_built[name].by_sample,
                    "is_whole": True,
                }
                for name, a in objects.items()
            }
            applied = (adapter.applied for adapter in self._optimizers())
            state[GRADIENTS] = _gradients.capture(self._all_parameters(), applied)
            per_rank = list(objects) if self.has_parts else self.per_rank()
            own: set[Place] = {(prefix + name,) for name in (*per_rank, *ours, NOTES, GRADIENTS)}
            own |= {(prefix + EXTRAS, name) for name in per_rank}
            own |= {(prefix + name, key) for name, a in objects.items() for key in a.own_keys()}
            frozen = {(prefix + n, key) for n, a in objects.items() for key in a.frozen_keys()}
            with ExitStack() as hidden:
                for name, built in self._as_built.items():
                    hidden.enter_context(hidden_in(state[name], built.secrets))
                state = {prefix + name: value for name, value in state.items()}
                snapshot = take_snapshot(state, own=own, frozen=frozen)
            snapshot.sharded |= self.has_parts or any(
                type(a) is ZeroAdapter for a in objects.values()
            )
            yield snapshot

    @without_collections()
    def restore(self, reader: Reader, causes: list[Change], allowed: list[str]) -> list[Change]:
        """Bring every object to the stored state, and return the settings that have changed.

        `causes` are the changes accepted so far, to the config and to `run.*`.
        """
        restore = Restore(
            self._objects, self._as_built, reader, self._team, self._device, causes, allowed
        )
        restore.load()
        applied = (adapter.applied for adapter in self._optimizers())
        _gradients.restore(reader, self._all_parameters(), applied)
        for warning in restore.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                console.warn("%s", warning)
        return restore.changes

    def restore_weights(self, reader: Reader, causes: list[Change], allowed: list[str]) -> None:
        """Only the models and their averages. A whole `restore` must follow."""
        restore = Restore(
            self._objects, self._as_built, reader, self._team, self._device, causes, allowed
        )
        restore.load_only(
            lambda a: isinstance(a, EMAAdapter) or (isinstance(a, ModuleAdapter) and a.parameters())
        )

    def go_back(self, reader: Reader) -> None:
        """Before a restore of objects that have trained on: take away what it would leave."""
        records = reader.read(NOTES, device=self._device)
        for adapter in self._optimizers():
            if adapter.name in records:
                adapter.rewind_groups(records[adapter.name]["notes"])

    def refuse_leftovers(self, reader: Reader) -> None:
        """After a restore of objects that had trained on.

        What was still as built is not in the checkpoint, so a later change in place has stayed.
        """
        records = reader.read(NOTES, device=self._device)
        for name, adapter in self._objects.items():
            if name in records:
                then, now = map(adapter.moved_attributes, (records[name]["notes"], adapter.notes()))
                if key := min(now - then, default=None):
                    raise ChangeError(f"{name}.{key} has changed in place since the checkpoint.")

    def close(self) -> None:
        """Also lets go of the objects, whose device memory the next fold may need."""
        for adapter in self._objects.values():
            adapter.close()
        self._objects.clear()
        self._as_built.clear()


def _by_sample(reader: Reader | None, name: str) -> dict[str, str]:
    if reader is None or name not in reader.manifest.run.kinds:
        return {}
    return dict(reader.outline(NOTES, name, "by_sample"))


def _check_storable(adapter: Adapter) -> None:
    """So that it fails now, and not at the first save."""
    try:
        state = adapter.capture()
    except RuntimeError as error:
        raise StateError(
            f"run.track({adapter.name}=...) cannot get the state of this "
            f"{type(adapter.obj).__name__}: {str(error).rstrip('.')}. Say what to store with "
            "sr.state(get, set)."
        ) from error
    take_snapshot({adapter.name: state})
