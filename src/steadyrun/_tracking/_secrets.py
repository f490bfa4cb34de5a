"""A secret that the script builds into a tracked object, as by tracking its config.

It is no state: checkpoints have it hidden, and a resume takes it from the script.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from steadyrun._secrets import hide_known
from steadyrun._tracking._adapter import Settings
from steadyrun._tracking._summaries import SCALARS
from steadyrun._tracking._trees import find, put


def secrets_among(values: Settings) -> Settings:
    """The texts, and lists of them, with a secret of the config, command line or environment."""
    texts = {place: value for place, value in values.items() if place and _is_text(value)}
    hidden = hide_known(list(texts.values()))
    pairs = zip(texts.items(), hidden, strict=True)
    return {place: value[:] for (place, value), shown in pairs if shown != value}


@contextmanager
def hidden_in(state: Any, secrets: Settings) -> Iterator[None]:
    """In place and for a moment, since a copy would lose what the state shares with others."""
    with ExitStack() as undo:
        for place, value in secrets.items():
            holder, live = find(state, place[:-1]), find(state, place)
            if _is_text(live) and live == value and not isinstance(holder, tuple):
                undo.callback(put, holder, place[-1], live)
                put(holder, place[-1], hide_known(value))
        yield


def _is_text(value: Any) -> bool:
    return type(value) is str or (type(value) is list and set(map(type, value)) <= SCALARS)
