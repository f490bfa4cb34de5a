"""The wrappers that users put around objects, to say how to track them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, eq=False)
class State:
    state_dict: Callable[[], object]
    load_state_dict: Callable[[Any], object]


@dataclass(frozen=True, eq=False)
class PerRank:
    obj: object


@dataclass(frozen=True, eq=False)
class Trainable:
    model: torch.nn.Module


def state(get: Callable[[], object], set: Callable[[Any], object]) -> State:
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


def per_rank(obj: object) -> PerRank:
    """Mark a trackable object as differing between ranks, so that each rank's is stored.

    On more ranks than before, the new ranks keep the object as the script built it. Fewer ranks
    are refused, unless `allow_change` has `run.world_size`.

    >>> import steadyrun as sr
    >>> replay_buffer = []
    >>> with sr.Run("run") as run:
    ...     run.track(replay=sr.per_rank(replay_buffer))
    """
    return obj if isinstance(obj, PerRank) else PerRank(obj)


def trainable(model: torch.nn.Module) -> Trainable:
    """Track a model without the frozen weights that training leaves alone.

    The script must rebuild those, and a resume refuses others. Each save hashes them in its pause.

    >>> import torch, steadyrun as sr
    >>> model = torch.nn.Sequential(torch.nn.Embedding(9, 4).requires_grad_(False))
    >>> with sr.Run("run") as run:
    ...     run.track(model=sr.trainable(model.append(torch.nn.Linear(4, 2))))
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"sr.trainable takes a torch.nn.Module, not a {type(model).__name__}.")
    return Trainable(model)
