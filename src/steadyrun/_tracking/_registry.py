"""The named objects that a checkpoint holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from steadyrun import console
from steadyrun._changes import Change, is_allowed, refuse_unless_allowed
from steadyrun._collector import without_collections
from steadyrun._data import GENERATORS, has_state
from steadyrun._format import Place
from steadyrun._tensors import Snapshot, take_snapshot
from steadyrun._tracking import _as_built, _retune
from steadyrun._tracking._gradients import Gradients
from steadyrun._tracking._modules import TrackedModule, TrackedTrainable
from steadyrun._tracking._optimizers import TrackedOptimizer
from steadyrun._tracking._schedulers import TrackedScheduler
from steadyrun._tracking._tracked import PerRank, Tracked, Trainable
from steadyrun._tracking._values import MUTABLE, TrackedGenerator, TrackedValue
from steadyrun.checkpoint import Reader
from steadyrun.dist import Team
from steadyrun.errors import ChangeError, StateError, SteadyrunError, UsageError
from steadyrun.optim import EMA

# Our own entries in a checkpoint's state, beside the user's names.
NOTES, GRADIENTS, DATA, DDP = (f"steadyrun.{n}" for n in ("notes", "gradients", "data", "ddp"))


class TrackedScaler(Tracked):
    kind = "scaler"


class TrackedEMA(Tracked):
    kind = "ema"

    def held(self) -> AbstractContextManager[object]:
        return self.obj._suspended()  # type: ignore[no-any-return]


_ADAPTERS: list[tuple[Any, Callable[[str, Any], Tracked]]] = [
    (torch.nn.Module, TrackedModule),
    (LRScheduler, TrackedScheduler),
    (torch.amp.GradScaler, TrackedScaler),
    (EMA, TrackedEMA),
    (GENERATORS, TrackedGenerator),
]


class Registry:
    def __init__(self, team: Team, device: torch.device, current_step: Callable[[], int]) -> None:
        self._team, self._device = team, device
        self._gradients = Gradients(current_step)
        self._objects: dict[str, Tracked] = {}
        self._per_rank: set[str] = set()
        self._as_built: dict[str, _as_built.Settings] = {}

    @without_collections()
    def add(self, name: str, obj: Any) -> None:
        """Between loops, a name that an earlier loop has seen may be given to another object."""
        is_replaced = self._as_built.pop(name, None) is not None
        self._per_rank.discard(name)
        if (
            (name in self._objects and not is_replaced)
            or name.startswith("steadyrun.")
            or name == "$"
        ):
            raise UsageError(
                f"The name {name!r} is taken. Track each object once, by its own name."
            )
        tracked = self._adapt(name, obj.obj if isinstance(obj, PerRank) else obj)
        try:
            state = tracked.get()
        except RuntimeError as error:
            raise StateError(
                f"run.track({name}=...) cannot get the state of this {type(tracked.obj).__name__}: "
                f"{str(error).rstrip('.')}. Say what to store with sr.state(get, set)."
            ) from error
        take_snapshot({name: state})  # so that it fails here, not at the first save
        self._objects[name] = tracked
        if isinstance(tracked, TrackedOptimizer):
            self._gradients.watch(tracked.obj)
        if isinstance(obj, PerRank):
            self._per_rank.add(name)

    def _adapt(self, name: str, obj: Any) -> Tracked:
        if isinstance(obj, Trainable):
            return TrackedTrainable(name, obj.model)
        if isinstance(obj, torch.optim.Optimizer):
            return TrackedOptimizer(name, obj, self._module_parameters)
        for kind, adapter in _ADAPTERS:
            if isinstance(obj, kind):
                return adapter(name, obj)
        if has_state(obj):
            return Tracked(name, obj)
        if isinstance(obj, MUTABLE):
            return TrackedValue(name, obj)
        raise StateError(
            f"run.track({name}=...) got a {type(obj).__name__}, which has no state_dict() and "
            "load_state_dict(), and cannot be restored in place. Keep it in a dict and track "
            "that, or use sr.state(get, set)."
        )

    def holds(self, obj: object) -> bool:
        return any(tracked.obj is obj for tracked in self._objects.values())

    def kinds(self) -> dict[str, str]:
        return {name: tracked.kind for name, tracked in self._objects.items()}

    def modules(self) -> list[torch.nn.Module]:
        return [t.obj for t in self._objects.values() if isinstance(t, TrackedModule)]

    def _module_parameters(self) -> dict[str, torch.Tensor]:
        modules = (t for t in self._objects.values() if isinstance(t, TrackedModule))
        return {f"{t.name}.{key}": p for t in modules for key, p in t.parameters().items()}

    def trained_parameters(self) -> dict[str, torch.Tensor]:
        """Those of the optimizers, by name; or with a hand-written update, the modules'."""
        known = {id(p): (name, p) for name, p in reversed(self._module_parameters().items())}
        optimizers = [t for t in self._objects.values() if isinstance(t, TrackedOptimizer)]
        if not optimizers:
            return dict(reversed(known.values()))
        return dict(
            known.get(id(parameter), (f"{tracked.name}[{index}]", parameter))
            for tracked in optimizers
            for index, parameter in enumerate(tracked.parameters())
        )

    def note_as_built(self) -> None:
        """As a loop is entered. An object is noted once, when it is first seen here."""
        for name, tracked in self._objects.items():
            if name not in self._as_built:
                tracked.note_as_built()
                self._as_built[name] = _as_built.settings(tracked)

    def weights(self) -> dict[str, Any]:
        """The live state of the objects that `sr.load_weights` reads."""
        kinds = ("module", "trainable", "ema")
        return {name: t.get() for name, t in self._objects.items() if t.kind in kinds}

    @contextmanager
    def snapshot(self, ours: dict[str, Any], prefix: str = "") -> Iterator[Snapshot]:
        """The present state under `prefix`, with `ours` beside it. Valid only inside the block."""
        objects = self._objects
        with without_collections(), ExitStack() as held:
            for tracked in objects.values():
                held.enter_context(tracked.held())
            state = {name: tracked.get() for name, tracked in objects.items()} | ours
            state[NOTES] = {
                name: {"notes": tracked.notes(), "as_built": self._as_built[name]}
                for name, tracked in objects.items()
            }
            state[GRADIENTS] = self._gradients.state(self.trained_parameters())
            own: set[Place] = {(prefix + n,) for n in (*self._per_rank, *ours, NOTES, GRADIENTS)}
            own |= {(prefix + name, key) for name, t in objects.items() for key in t.own_keys()}
            frozen = {(prefix + n, key) for n, t in objects.items() for key in t.frozen_keys()}
            state = {prefix + name: value for name, value in state.items()}
            yield take_snapshot(state, own=own, frozen=frozen)

    def restore(self, reader: Reader, causes: list[Change], allowed: list[str]) -> list[Change]:
        """Bring every object to the stored state, and return the settings that have changed.

        `causes` are the changes accepted so far, to the config and to `run.*`.
        """
        plan = self._plan(reader, causes, allowed)
        self._refuse_edits_to_the_script(reader, plan.changes, causes, allowed)
        self._restore_all(reader, plan)
        return plan.changes

    def _refuse_edits_to_the_script(
        self, reader: Reader, retuned: list[Change], causes: list[Change], allowed: list[str]
    ) -> None:
        """A new hyperparameter needs a permission, unless an accepted change accounts for it."""
        meta, names = reader.manifest.run, {change.name for change in causes}
        if names - {"run.epochs", "run.steps"} or meta.world_size != self._team.size:
            return

        def is_fine(change: Change) -> bool:
            owner, key = change.name.partition(".")[0], change.name.rpartition(".")[2]
            is_stretched = bool(causes) and meta.kinds.get(owner) == "scheduler"
            return is_stretched or any(is_allowed(n, allowed) for n in (key, f"run.{key}"))

        unexplained = [change for change in retuned if not is_fine(change)]
        refuse_unless_allowed(unexplained, allowed, reader.manifest.folder.parents[1])

    @without_collections()
    def _plan(self, reader: Reader, causes: list[Change], allowed: list[str]) -> _retune.Plan:
        """Find what the user has retuned, given the changes that are accepted so far."""
        self._check_names(reader)
        stored, compared = reader.read(NOTES), []
        for name, tracked in self._restorable(reader).items():
            outline = reader.outline(name)
            if isinstance(tracked, TrackedModule):
                tracked.follows_script = any(not c.name.startswith("run.") for c in causes)
            if isinstance(tracked, TrackedScheduler):
                tracked.check_make(stored[name]["notes"])
                outline = reader.read(name)
            elif tracked.kind == "optimizer" and "param_groups" in outline:
                outline["param_groups"] = reader.read(name, "param_groups")
            then, now = stored[name]["as_built"], self._as_built[name]
            read = partial(reader.read, name)
            compared.append(_as_built.Compared(tracked, then, now, outline, read))
        return _retune.plan(compared, causes, allowed)

    @without_collections()
    def _restore_all(self, reader: Reader, plan: _retune.Plan) -> None:
        stored, objects = reader.read(NOTES), self._restorable(reader)
        if plan.may_call_lambdas:  # they may read any other state
            for name in [n for n, t in objects.items() if t.kind not in _retune.SCHEDULED]:
                self._restore(objects.pop(name), reader, plan, stored[name]["notes"])
        plan.reschedule()
        for name, tracked in objects.items():
            self._restore(tracked, reader, plan, stored[name]["notes"])
        self._gradients.load(reader, GRADIENTS, self.trained_parameters())
        if self._per_rank and reader.manifest.run.world_size != self._team.size:
            console.warn(
                "%s cannot be resharded: ranks that existed get their own back, new ones start "
                "afresh, and the rest is dropped.",
                ", ".join(sorted(self._per_rank)),
            )

    def _restore(self, tracked: Tracked, reader: Reader, plan: _retune.Plan, notes: Any) -> None:
        name = tracked.name
        # Only now, since an earlier object's restore may have rebuilt this one.
        tracked.prepare(reader.outline(name), notes)
        into = tracked.destinations(notes)
        value = plan.apply(name, reader.read(name, into=into, device=self._device))
        try:
            tracked.set(value, notes)
        except SteadyrunError:
            raise
        except (RuntimeError, ValueError, KeyError) as error:
            raise tracked.misfit([f"{type(error).__name__}: {error}"]) from error
        self._as_built[name] |= plan.stays[name]  # so that a later resume can still take them

    def _restorable(self, reader: Reader) -> dict[str, Tracked]:
        is_new = self._team.rank >= reader.manifest.run.world_size
        return {n: t for n, t in self._objects.items() if not (is_new and n in self._per_rank)}

    def _check_names(self, reader: Reader) -> None:
        then, now = reader.manifest.run.kinds, self.kinds()
        problems = [f"{name} is in the checkpoint, but not tracked" for name in then.keys() - now]
        problems += [f"{name} is tracked, but not in the checkpoint" for name in now.keys() - then]
        problems += [
            f"{name} was tracked as a {then[name]!r}, and now as a {now[name]!r}"
            for name in now.keys() & then
            if then[name] != now[name]
        ]
        if problems:
            raise ChangeError(
                f"The tracked objects differ from those in {reader.manifest.folder}: "
                f"{'; '.join(sorted(problems))}. Track the same names as before, or use a new "
                "folder and sr.load_weights."
            )

    def close(self) -> None:
        """Also lets go of the objects, whose device memory the next fold may need."""
        self._gradients.close()
        self._objects.clear()
