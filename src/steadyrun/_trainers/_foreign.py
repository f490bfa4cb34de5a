"""Reaching into another library: only into versions that are known, and only for a while."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from typing import Any

from steadyrun import console
from steadyrun.errors import UsageError

_UNTESTED = "STEADYRUN_UNTESTED_TRAINER"
Version = tuple[int, int]


def require_known(
    library: str,
    version: str,
    tested: tuple[Version, Version],
    trainer: object,
    names: Iterable[str],
) -> None:
    """`tested` is the oldest and the newest, and `names` are the private attributes that we use."""
    (major, minor), (last_major, last_minor) = tested
    repair = f"pip install '{library}>={major}.{minor},<{last_major}.{last_minor + 1}'"
    for name in names:
        try:
            attrgetter(name)(trainer)
        except AttributeError:
            raise UsageError(
                f"This trainer, of {library} {version}, has no `{name}`, which an exact resume "
                f"needs. Use a version that has it: {repair}."
            ) from None
    if tested[0] <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= tested[1]:
        return
    risk = f"steadyrun has not been tested with {library} {version}, so a resume may not be exact."
    if not os.environ.get(_UNTESTED):
        raise UsageError(
            f"{risk} Upgrade steadyrun, or {repair}; or set {_UNTESTED}=1, and try your script "
            "with `steadyrun check`."
        )
    console.warn("%s", risk)


class Patches(ExitStack):
    """Changes to single objects, never to classes, which are undone on leaving."""

    def set(self, owner: object, name: str, value: object) -> None:
        is_property = inspect.isdatadescriptor(getattr(type(owner), name, None))
        if name in vars(owner) or is_property:
            self.callback(setattr, owner, name, getattr(owner, name))
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """`around` gets the method, and then its arguments."""
        self.set(owner, name, partial(around, getattr(owner, name)))
