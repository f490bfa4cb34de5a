"""A dict with attribute access."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, NoReturn

from steadyrun._wording import did_you_mean


class Config(dict[Any, Any]):
    """A real dict whose keys are also attributes, at every depth.

    A key named like a method of dict, such as `items`, is read with brackets.

    >>> cfg = Config({"optim": {"lr": 0.1}}, epochs=3)
    >>> cfg.optim.lr = 0.2
    >>> cfg
    {'optim': {'lr': 0.2}, 'epochs': 3}
    >>> cfg.epoch
    Traceback (most recent call last):
    AttributeError: The config has no key 'epoch'. Did you mean 'epochs'?
    """

    __slots__ = ()

    def __init__(self, /, *args: Any, **items: Any) -> None:
        self.update(*args, **items)

    def __setitem__(self, key: Hashable, value: object) -> None:
        super().__setitem__(key, _wrap(value))

    def __missing__(self, key: Hashable) -> NoReturn:
        raise KeyError(self._no_such(key))

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            # With `name` set, Python leaves `obj` out, and so adds no second "Did you mean".
            raise AttributeError(self._no_such(name), name=name)
        return self[name]

    def __setattr__(self, name: str, value: object) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> None:
        if name not in self:
            raise AttributeError(self._no_such(name))
        del self[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(key for key in self if isinstance(key, str))]

    # dict's own versions of these bypass `__setitem__`, or return a bare dict.
    def update(self, /, *args: Any, **items: Any) -> None:
        for key, value in dict(*args, **items).items():
            self[key] = value

    def setdefault(self, key: Any, default: Any = None, /) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def copy(self) -> Config:
        return Config(self)

    def __or__(self, other: Any) -> Config:
        return Config({**self, **other})

    def __ior__(self, other: Any) -> Config:
        self.update(other)
        return self

    def _no_such(self, key: object) -> str:
        return f"The config has no key {key!r}.{did_you_mean(str(key), map(str, self))}"


def _wrap(value: Any) -> object:
    if type(value) in (dict, OrderedDict):
        return Config(value)
    if type(value) in (list, tuple):
        items = [_wrap(item) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return type(value)(items)
    return value
