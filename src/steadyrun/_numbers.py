"""Checks of numeric arguments, with one wording for their errors."""

import math
import operator


def whole_number(name: str, value: object, minimum: int = 0) -> int:
    """`value` as an int. NumPy integers pass; floats and bools do not."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, but is {value!r}.")
    number = operator.index(value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {number}.")
    return number


def real_number(
    name: str, value: object, minimum: float = -math.inf, maximum: float = math.inf
) -> float:
    """`value` as a finite float. NumPy scalars and 0-dim tensors pass; text and bools do not."""
    if isinstance(value, bool | str) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, but is {value!r}.")
    number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, but is {value!r}.")
    if not minimum <= number <= maximum:
        span = f"at least {minimum:g}" if maximum == math.inf else f"{minimum:g} to {maximum:g}"
        raise ValueError(f"{name} must be {span}, but is {value!r}.")
    return number


def seed_number(value: object) -> int:
    if (number := whole_number("seed", value)) >> 64:
        raise ValueError(f"seed must be less than 2**64, but is {number}.")
    return number
