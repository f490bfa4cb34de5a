"""One model's weights from all the ranks that tracked a part of it, such as a pipeline's stage."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from steadyrun import console
from steadyrun._format import Manifest, interpreting
from steadyrun.checkpoint._foreign._outline import Weights, outline_of
from steadyrun.checkpoint._reader import Reader
from steadyrun.errors import ChoiceError


def weights_at(reader: Reader, *place: str) -> Weights:
    """As one rank held them, still unread."""
    with interpreting(reader.manifest.folder):
        outline = outline_of(reader.outline(*place), lambda *rest: reader.read(*place, *rest))
        if not all(type(key) is str for key in outline):
            raise ValueError(f"the keys of {place[0]} are not names")
        return dict(outline.items())


def joined(manifest: Manifest, place: tuple[str, ...], model: str) -> Weights:
    """What all ranks held at `place`. `model` names the module whose keys those are.

    Ranks differ in their buffers as a matter of course, and the lowest one's are taken.
    """
    first = Reader(manifest)
    weights, entries = weights_at(first, *place), first.entries(*place)
    holders, has_other_keys = dict.fromkeys(entries, 0), False
    parameters = _parameters(first, model, entries)
    clashes: dict[str, int] = {}
    for rank, own in manifest.ranks.items():
        if place[0] not in own.state and not own.tensors:
            continue
        reader = Reader(manifest, rank)
        theirs = reader.entries(*place)
        has_other_keys |= theirs.keys() != first.entries(*place).keys()
        differing = [key for key in theirs if not entries.get(key, theirs[key]).equals(theirs[key])]
        clashes = dict.fromkeys(_parameters(reader, model, differing), rank) | clashes
        if new := [key for key in theirs if key not in entries]:
            weights |= {k: v for k, v in weights_at(reader, *place).items() if k not in weights}
            entries = entries | {key: theirs[key] for key in new}
            holders |= dict.fromkeys(new, rank)
    if clashes:
        key, rank = min(clashes.items())
        problem = f"Ranks {holders[key]} and {rank} of {manifest.folder} each have their own {key}"
        repair = f"For one rank's weights, pass name='{place[0]}@{rank}'."
        frozen = set(note(first, model, "flags", "frozen") or ())
        has_common = any((one in frozen) == (key in frozen) for one in parameters - clashes.keys())
        if has_other_keys or has_common or any(phase.shares for phase in manifest.run.phases):
            raise ChoiceError(
                f"{problem}, so one model cannot hold both. {repair} To load them as a whole, "
                "give each stage's or expert's layers the names that they have in the whole model."
            )
        console.warn("%s, and these are rank %d's. %s", problem, holders[key], repair)
    return weights


def _parameters(reader: Reader, model: str, keys: Collection[str]) -> set[str]:
    """None, where the checkpoint does not tell them from buffers."""
    others = note(reader, model, "not_parameters") if keys else None
    return set() if others is None else set(keys) - set(others)


def note(reader: Reader, model: str, *place: str) -> Any:
    """From what tracking noted about a module. None if the checkpoint has no such thing."""
    with interpreting(reader.manifest.folder), suppress(KeyError):
        return reader.read("steadyrun.notes", model, "notes", *place)
    return None
