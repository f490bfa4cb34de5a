"""Which part of an outline holds the weights that were asked for."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from steadyrun.checkpoint._foreign._averages import averages_within
from steadyrun.checkpoint._foreign._layout import is_ema
from steadyrun.checkpoint._foreign._outline import Stored, Weights, children, is_tensor
from steadyrun.errors import CheckpointError, ChoiceError

_DEPTH = 6
_USUAL = re.compile(r"(model|module|net|network|params|weights)?_?(state(_?dict)?)?")
_NOT_A_MODEL = re.compile(
    r"(opt(_\w)?|optim\w*|\w*optimizers?|\w*schedulers?|\w*scaler|amp|\w*rng|random|loops|callbacks"
    r"|hyper_parameters|hparams|criterion|loss(_fn)?|metrics?|averaging)(_states?(_dict)?)?"
)
_LAYER_KEY = re.compile(r"\.|weight$|bias$")
_PART_OF_LAYER = ("_extra_state", "_packed_params")


class Nameless(NamedTuple):
    """Averaged parameters without names, and the groups of the optimizer that ordered them."""

    tensors: list[Stored]
    groups: list[dict[str, Any]]


class Choice(NamedTuple):
    """A model's weights, unread; and, if they were asked for, the averages that replace them."""

    weights: Weights
    averages: Weights | Nameless | None = None  # perhaps still in their holder


class _Found(NamedTuple):
    place: tuple[str, ...]
    value: Any

    @property
    def name(self) -> str:
        return ".".join(self.place)

    @property
    def is_averaged(self) -> bool:
        return any(map(is_ema, self.place))


def choose(outline: object, name: str | None, origin: Path) -> Choice:
    top = children(outline)
    if {"current_model_state", "averaging_state", "state_dict"} <= top.keys():
        # Lightning's WeightAveraging puts the average where the live weights usually are.
        outline = {"current_model_state": top["current_model_state"], "ema": top["state_dict"]}
        name = "ema" if name == "state_dict" else name
    found = list(_search(outline, (), set()))
    named = [entry for entry in found if not isinstance(entry.value, Nameless)]
    models = _models(entry for entry in named if not entry.is_averaged)
    if not (named if name is None else found):
        contents = ", ".join(map(repr, list(top)[:20])) or "a single value"
        raise CheckpointError(f"{origin} holds no state dict of tensors. It holds {contents}.")
    if name is None:
        return Choice(_only(models or named, origin).value)

    matches = [entry for entry in found if entry.name == name]
    matches = matches or [entry for entry in found if f".{name}." in f".{entry.name}."]
    if not matches and is_ema(name):
        averaged = [entry for entry in found if entry.is_averaged]
        averaged = averaged or [
            _Found((*model.place, child or "ema"), state)
            for model in models
            for child, state in averages_within(model.value).items()
        ]
        matches = [entry for entry in averaged if entry.name == name]
        matches = matches or (averaged if name == "ema" else [])
    if not matches:
        names = ", ".join(repr(entry.name) for entry in found if entry.place)
        repair = f"Pass name= one of {names}" if names else "It holds one model: leave out name="
        raise ChoiceError(f"{origin} has no weights called {name!r}. {repair}.")
    match = _only(matches, origin)
    if not match.is_averaged and not is_ema(name):
        return Choice(match.value)
    return Choice(models[0].value if len(models) == 1 else {}, match.value)


def _search(node: object, place: tuple[str, ...], seen: set[int]) -> Iterator[_Found]:
    """Each state dict, and each row of averaged tensors, from `node` down."""
    items = children(node)
    if not items or id(node) in seen or len(place) > _DEPTH:
        return
    if not all(map(is_tensor, items.values())):  # one state dict may well have two names
        seen.add(id(node))
    below: list[_Found] = []
    for key, value in items.items():
        here = (*place, str(key))
        if _is_row(value) and (is_ema(key) or key == "shadow_params"):
            tensors = [tensor for _, tensor in sorted(children(value).items())]
            groups = children(children(items.get("opt", node)).get("param_groups")).values()
            here = here if any(map(is_ema, here)) else (*here, "ema")
            below.append(_Found(here, Nameless(tensors, [children(group) for group in groups])))
        elif not _is_in_layer(key) and not (key == "state" and "param_groups" in items):
            below += _search(value, here, seen)
    keys = [key for key, value in items.items() if isinstance(key, str) and is_tensor(value)]
    if keys and (not below or any("." in key for key in keys)):
        weights = {key: value for key, value in items.items() if _is_weight(key, value)}
        yield _Found(place, weights)
    yield from below


def _is_row(node: object) -> bool:
    items = children(node)
    return bool(items) and all(type(k) is int and isinstance(v, Stored) for k, v in items.items())


def _is_in_layer(key: object) -> bool:
    return isinstance(key, str) and key.endswith(_PART_OF_LAYER)


def _is_weight(key: object, value: object) -> bool:
    """False of the epoch and the like, which some people put beside the weights."""
    if not isinstance(key, str):
        return False
    return is_tensor(value) or _is_in_layer(key) or ("." in key and not children(value))


def _models(found: Iterable[_Found]) -> list[_Found]:
    """The entries that could be the model, leaving out statistics and the trainer's own state."""
    entries = [e for e in found if not any(_NOT_A_MODEL.fullmatch(p.lower()) for p in e.place)]
    likely = [
        entry
        for entry in entries
        if any(map(_LAYER_KEY.search, entry.value))
        or all(_USUAL.fullmatch(part.lower()) for part in entry.place)
    ]
    layouts = [entry.value.keys() for entry in likely]
    return [entry for entry in entries if entry.value.keys() in layouts] or entries


def _only(found: list[_Found], origin: Path) -> _Found:
    if any(entry.value != found[0].value for entry in found):
        names = ", ".join(repr(entry.name) for entry in found)
        raise ChoiceError(f"{origin} holds several models. Pass name= one of {names}.")
    return found[0]
