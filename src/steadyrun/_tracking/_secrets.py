"""A secret that the script builds into a tracked object, as by tracking its config.

It is no state: checkpoints have it hidden, and a resume takes it from the script.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from steadyrun._format import Place
from steadyrun._secrets import hide_known
from steadyrun._tracking._adapter import Settings
from steadyrun._tracking._summaries import is_plain
from steadyrun._tracking._trees import find, put

_MAY_HOLD_TEXT = (str, list, tuple, set, frozenset)


def secrets_among(values: Settings) -> Settings:
    """The texts, and lists of them, with a secret of the config, command line or environment."""
    texts = {place: value for place, value in values.items() if type(value) in _MAY_HOLD_TEXT}
    hidden = hide_known(list(texts.values()))
    pairs = zip(texts.items(), hidden, strict=True)
    return {
        p: copy.deepcopy(value) for (p, value), shown in pairs if shown != value and is_plain(value)
    }


@contextmanager
def hidden_in(state: object, secrets: Settings) -> Iterator[None]:
    """In place and for a moment, since a copy would lose what the state shares with others."""
    with ExitStack() as undo:
        for place, value in secrets.items():
            if not _holds(state, place, value):
                continue
            holder = find(state, place[:-1])
            key: Any = place[-1] if place else slice(None)  # a list that is tracked by itself
            if not isinstance(holder, (tuple, set, frozenset, str)):
                undo.callback(put, holder, key, find(state, place) if place else value)
                put(holder, key, hide_known(value))
        yield


def replaced(tree: object, place: Place, old: object, new: object) -> Any:
    """`tree`, or if it has `old` at that place, a shallow copy of it with `new` there."""
    if not _holds(tree, place, old):
        return tree
    if not place:
        return copy.deepcopy(new)
    put(tree := copy.copy(tree), place[0], replaced(find(tree, place[:1]), place[1:], old, new))
    return tree


def _holds(tree: object, place: Place, value: object) -> bool:
    return type(live := find(tree, place)) is type(value) and is_plain(live) and live == value
