"""A trainer's own settings, its validation's generators, and its callbacks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from steadyrun._data import Parts, get_state, set_state
from steadyrun._nested import StateDict
from steadyrun._tracking import Companion

T = TypeVar("T")


class Settings(Companion):
    """A resume with other values is refused, until they are allowed."""

    follows_config = True

    def __init__(self, values: StateDict) -> None:
        super().__init__()
        self._values = {key: value for key, value in values.items() if _is_plain(value)}

    def state_dict(self) -> StateDict:
        return self._values

    def is_setting(self, key: object) -> bool:
        return True


class Callbacks(Companion):
    """Those that declare no state. They share one name, so that one may come or go at a resume."""

    def __init__(self) -> None:
        super().__init__()
        self.by_name: dict[str, object] = {}

    def attributes(self) -> StateDict:
        each = self.by_name.items()
        return {f"{name}.{key}": value for name, one in each for key, value in vars(one).items()}

    def home_of(self, key: str) -> tuple[dict[str, object], str]:
        callback, _, name = key.partition(".")
        return getattr(self.by_name.get(callback), "__dict__", {}), name


class Generators(Companion):
    """Those that the validation data holds. No feed reads it, so they run on through the run."""

    def __init__(self, *holders: object) -> None:
        super().__init__()
        found = {id(one): one for holder in holders for one in Parts(holder).generators(holder)}
        self._generators = list(found.values())

    def notes(self) -> list[Any]:
        return list(map(get_state, self._generators))

    def load_notes(self, notes: list[Any]) -> None:
        for generator, state in zip(self._generators, notes, strict=False):
            set_state(generator, state)


def unique_names(callbacks: Iterable[T]) -> Iterator[tuple[str, T]]:
    """Each by its class, numbered from the second of a kind on."""
    seen: Counter[str] = Counter()
    for callback in callbacks:
        seen[name := type(callback).__name__] += 1
        yield name + (str(seen[name]) if seen[name] > 1 else ""), callback


def _is_plain(value: object) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_plain(item) for key, item in value.items())
    if type(value) is list or type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str)
