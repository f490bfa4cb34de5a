"""The generators and counters that samplers and streams hold, and their states."""

from __future__ import annotations

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


class Attached:
    """The generators that some objects, such as a loader and its sampler, hold as attributes."""

    def __init__(self, owners: Iterable[object]) -> None:
        self._owners = list(owners)

    def get(self) -> dict[str, Any]:
        return {name: get_state(generator) for name, generator in self._found().items()}

    def set(self, states: dict[str, Any]) -> None:
        for name, generator in self._found().items():
            if name in states:
                set_state(generator, states[name])

    def _found(self) -> dict[str, Any]:
        return {
            f"{index}.{name}.{type(value).__module__}": value
            for index, owner in enumerate(self._owners)
            for name, value in getattr(owner, "__dict__", {}).items()
            if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)
        }


class Counters:
    """The whole numbers that some objects hold as attributes, such as a count of epochs."""

    def __init__(self, owners: Iterable[object]) -> None:
        self._owners = [owner for owner in owners if hasattr(owner, "__dict__")]

    def get(self) -> dict[tuple[int, str], int]:
        return {
            (index, name): value
            for index, owner in enumerate(self._owners)
            for name, value in vars(owner).items()
            if type(value) is int
        }

    def set(self, values: dict[Any, int], at_other_times: list[dict[Any, int]]) -> None:
        """Only numbers that have moved are counters. The rest are settings, which may be new."""
        for (index, name), value in values.items():
            moved = any(other.get((index, name)) != value for other in at_other_times)
            if moved and index < len(self._owners):
                vars(self._owners[index])[name] = value
