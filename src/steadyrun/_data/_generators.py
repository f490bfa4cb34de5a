"""The generators that samplers and datasets hold."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeGuard

import numpy as np
import torch

from steadyrun import seeding

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def get_state(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()


def set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def is_own_generator(value: object) -> TypeGuard[Generator]:
    """The global ones are seeded anyway, and the operating system's has no state."""
    if not issubclass(type(value), GENERATORS) or isinstance(value, random.SystemRandom):
        return False
    owners = (getattr(draw, "__self__", None) for draw in (random.random, np.random.rand))
    return all(value is not one for one in (torch.default_generator, *owners))


def seed_each(generators: Sequence[Generator], seed: int) -> None:
    for index, generator in enumerate(generators):
        own = seeding.derive(seed, "held", index) % 2**32
        if isinstance(generator, np.random.Generator):
            set_state(generator, type(generator.bit_generator)(own).state)
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        else:
            generator.seed(own)


@contextmanager
def seeded(generators: Sequence[Generator], seed: int) -> Iterator[None]:
    """They come back as they were, just as if a worker had drawn from its copies."""
    states = list(map(get_state, generators))
    seed_each(generators, seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            set_state(generator, state)
