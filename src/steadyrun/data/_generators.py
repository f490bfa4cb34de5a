"""The state of a random generator, whichever library it is from."""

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
