"""What can be tracked: the base of the adapters, and the wrappers that users put around objects."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from steadyrun._format import Place, describe
from steadyrun._tensors import is_lazy, is_sharded
from steadyrun.checkpoint import Into
from steadyrun.errors import ChangeError


@dataclass(frozen=True, eq=False)
class State:
    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


@dataclass(frozen=True, eq=False)
class PerRank:
    obj: Any


@dataclass(frozen=True, eq=False)
class Trainable:
    model: torch.nn.Module


def state(get: Callable[[], Any], set: Callable[[Any], object]) -> State:
    """Make any state trackable: `get()` returns what to store, and `set(stored)` puts it back.

    >>> import types, steadyrun as sr
    >>> env = types.SimpleNamespace(level=1)
    >>> with sr.Run("run") as run:
    ...     run.track(level=sr.state(lambda: env.level, lambda v: setattr(env, "level", v)))
    """
    if not (callable(get) and callable(set)):
        raise TypeError(
            f"sr.state takes two functions, get() and set(value), not {get!r}, {set!r}."
        )
    return State(get, set)


def per_rank(obj: Any) -> PerRank:
    """Mark a trackable object as differing between ranks, so that each rank's is stored.

    On more ranks than before, the new ranks keep the object as the script built it.

    >>> import steadyrun as sr
    >>> replay_buffer = []
    >>> with sr.Run("run") as run:
    ...     run.track(replay=sr.per_rank(replay_buffer))
    """
    return obj if isinstance(obj, PerRank) else PerRank(obj)


def trainable(model: torch.nn.Module) -> Trainable:
    """Track only the parameters that train, and the buffers. The script must rebuild the rest.

    >>> import torch, steadyrun as sr
    >>> model = torch.nn.Sequential(torch.nn.Embedding(9, 4).requires_grad_(False))
    >>> with sr.Run("run") as run:
    ...     run.track(model=sr.trainable(model.append(torch.nn.Linear(4, 2))))
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"sr.trainable takes a torch.nn.Module, not a {type(model).__name__}.")
    return Trainable(model)


class Tracked:
    """An object with `state_dict` and `load_state_dict`. Subclasses adapt the other kinds."""

    kind = "object"

    def __init__(self, name: str, obj: Any) -> None:
        self.name, self.obj = name, obj

    def get(self) -> Any:
        return self.obj.state_dict()

    def notes(self) -> Any:
        """What a resume needs beside the state itself."""

    def held(self) -> AbstractContextManager[object]:
        """Entered while a checkpoint's state is read and copied."""
        return nullcontext()

    def own_keys(self) -> Iterable[Hashable]:
        """Keys of the state that may differ between ranks."""
        return ()

    def frozen_keys(self) -> Iterable[Hashable]:
        return ()

    def note_as_built(self) -> None:
        """Called once, before any restore and the first step."""

    def prepare(self, outline: Any, notes: Any) -> None:
        """Get ready for the stored state, given with meta tensors, or raise ChangeError."""

    def destinations(self, notes: Any) -> Into:
        """Where stored tensors go. A sharded one needs a live one to show how it is laid out."""
        current = self.get()

        def into(place: Place, stored: torch.Tensor) -> torch.Tensor | None:
            live = find(current, place[1:])
            return shaped_for(live, stored) if is_sharded(live) else None

        return into

    def set(self, stored: Any, notes: Any) -> None:
        self.obj.load_state_dict(stored)

    def misfit(self, problems: list[str]) -> ChangeError:
        listing = "".join(f"\n  {problem}" for problem in problems[:12])
        more = f"\n  and {len(problems) - 12} more" if len(problems) > 12 else ""
        return ChangeError(
            f"{self.name} does not fit the checkpoint:{listing}{more}\nBuild it as before to "
            "resume. For a changed model, use a new folder, and take over what still fits with "
            "sr.load_weights(old_run, model, strict=False)."
        )


def find(tree: Any, place: Place) -> Any:
    """The value at `place` within nested containers, or None."""
    for key in place:
        if isinstance(tree, dict):
            tree = tree.get(key)
        elif isinstance(tree, (list, tuple)) and isinstance(key, int) and key < len(tree):
            tree = tree[key]
        else:
            return None
    return tree


def shaped_for(
    model: torch.Tensor, stored: torch.Tensor, *, its_layout: bool = False
) -> torch.Tensor | None:
    """Room for `stored` with the sharding and device of `model`, if they have one shape.

    `its_layout` takes the strides too: a fused kernel pairs elements by their order in memory.
    """
    if is_lazy(model) or model.shape != stored.shape or not (stored.ndim or is_sharded(model)):
        return None  # a scalar may be a step count, which belongs on the CPU
    if its_layout or is_sharded(model):
        return torch.empty_like(model, dtype=stored.dtype)
    return torch.empty_like(stored, device=model.device)


def mismatch(place: Place, stored: torch.Tensor, live: torch.Tensor) -> str | None:
    if stored.shape != live.shape:
        return f"{describe(place)} had shape {list(stored.shape)}, and now has {list(live.shape)}"
    if stored.dtype != live.dtype:
        return f"{describe(place)} was {stored.dtype}, and now is {live.dtype}"
    return None
