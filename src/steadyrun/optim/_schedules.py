"""Learning rates as pure functions of the step, so that there is no state to save."""

import math
from collections.abc import Callable

from steadyrun._numbers import real_number, whole_number


def linear_lr(
    initial_lr: float, final_lr: float, step: int, total_steps: int, *, warmup_steps: int = 0
) -> float:
    """The rate at `step` on a straight line from `initial_lr` to `final_lr`.

    In every schedule the rate first rises from 0 at step 0 to `initial_lr` at `warmup_steps`,
    reaches `final_lr` at `total_steps`, and stays there. Count optimizer steps, not batches.

    >>> [linear_lr(1.0, 0.0, step, 6, warmup_steps=2) for step in range(8)]
    [0.0, 0.5, 1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """
    return _rate(_straight, initial_lr, final_lr, step, total_steps, warmup_steps)


def cosine_lr(
    initial_lr: float, final_lr: float, step: int, total_steps: int, *, warmup_steps: int = 0
) -> float:
    """The rate at `step` on half a cosine. The arguments are those of `linear_lr`.

    >>> [round(cosine_lr(1.0, 0.0, step, 4), 2) for step in range(5)]
    [1.0, 0.85, 0.5, 0.15, 0.0]
    """
    return _rate(_cosine, initial_lr, final_lr, step, total_steps, warmup_steps)


def exponential_lr(
    initial_lr: float, final_lr: float, step: int, total_steps: int, *, warmup_steps: int = 0
) -> float:
    """The rate at `step` when it shrinks by the same factor each step. Neither end may be 0.

    The arguments are those of `linear_lr`.

    >>> round(exponential_lr(0.1, 0.001, 50, 100), 12)
    0.01
    """
    if initial_lr == 0 or final_lr == 0:
        raise ValueError(
            f"An exponential schedule cannot start or end at 0, but goes from {initial_lr} to "
            f"{final_lr}. Give positive rates, or use linear_lr or cosine_lr."
        )
    return _rate(_geometric, initial_lr, final_lr, step, total_steps, warmup_steps)


def warmup_stable_decay_lr(
    initial_lr: float,
    final_lr: float,
    step: int,
    total_steps: int,
    *,
    warmup_steps: int = 0,
    decay_steps: int,
) -> float:
    """The rate at `step` when it holds at `initial_lr`, and falls in the last `decay_steps`.

    The fall is linear. The other arguments are those of `linear_lr`.

    >>> [warmup_stable_decay_lr(1, 0, i, 6, warmup_steps=2, decay_steps=2) for i in range(7)]
    [0.0, 0.5, 1.0, 1.0, 1.0, 0.5, 0.0]
    """
    decay_steps = whole_number("decay_steps", decay_steps)
    return _rate(_straight, initial_lr, final_lr, step, total_steps, warmup_steps, decay_steps)


def _straight(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


def _cosine(start: float, end: float, progress: float) -> float:
    return _straight(start, end, (1 - math.cos(math.pi * progress)) / 2)


def _geometric(start: float, end: float, progress: float) -> float:
    return start * math.pow(end / start, progress)


def _rate(
    curve: Callable[[float, float, float], float],
    initial_lr: float,
    final_lr: float,
    step: int,
    total_steps: int,
    warmup_steps: int,
    decay_steps: int | None = None,
) -> float:
    start, end = real_number("initial_lr", initial_lr, 0), real_number("final_lr", final_lr, 0)
    step, total = whole_number("step", step), whole_number("total_steps", total_steps, 1)
    warmup = whole_number("warmup_steps", warmup_steps)
    if warmup + (decay_steps or 0) > total:
        decay = f" and {decay_steps} decay steps" if decay_steps else ""
        raise ValueError(f"{warmup} warm-up steps{decay} do not fit in {total} total steps.")
    decay_from = warmup if decay_steps is None else total - decay_steps
    if step >= total:
        return end
    if step < warmup:
        return start * step / warmup
    if step <= decay_from:
        return start
    return curve(start, end, (step - decay_from) / (total - decay_from))
