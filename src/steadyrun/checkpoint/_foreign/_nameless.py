"""Give names to averaged tensors that were stored in an optimizer's order, or refuse to guess."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from steadyrun.checkpoint._foreign._choose import Nameless
from steadyrun.checkpoint._foreign._outline import Stored, Weights, children
from steadyrun.errors import CheckpointError

_STATISTICS = ("running_mean", "running_var")
_SAMPLE = 256  # values compared in each tensor
_MARGIN = 0.25  # how much nearer to another parameter an average must be to count as misplaced


class Hints(NamedTuple):
    """What the caller's model and optimizer show, in terms of the checkpoint's keys."""

    buffers: Collection[str] = ()
    frozen: Collection[str] = ()
    ties: Mapping[str, str] = {}  # each key of a tied tensor, with its first
    groups: Sequence[list[str]] = ()  # the keys in each of the optimizer's groups


def name_averages(row: Nameless, live: Weights, hints: Hints, origin: Path) -> dict[str, Stored]:
    """The averaged tensors, each under every key that its parameter has in `live`."""
    tensors = {key: value for key, value in live.items() if isinstance(value, Stored)}
    firsts: dict[Stored, str] = {}
    owners = {
        key: firsts.setdefault(tensors.get(hints.ties.get(key, key), tensor), key)
        for key, tensor in tensors.items()
    }
    order = known = _recorded_order(row, tensors) or _given_order(row, hints, origin)
    if order is None:
        parameters = {
            key: tensor
            for key, tensor in tensors.items()
            if owners[key] == key
            and key not in hints.buffers
            and (tensor.dtype.is_floating_point or tensor.dtype.is_complex)
            and not key.endswith(_STATISTICS)
        }
        trained = {key: tensor for key, tensor in parameters.items() if key not in hints.frozen}
        order = _infer_order(row, trained if len(trained) == len(row.tensors) else parameters)
    if order is None:
        raise _unknown(origin, "their shapes do not show which parameter each belongs to")

    shapes = [tensors[key].shape if key in tensors else None for key in order]
    if shapes != [tensor.shape for tensor in row.tensors]:
        raise _unknown(origin, f"the optimizer's {len(order)} parameters do not have their shapes")
    averages = dict(zip((owners[key] for key in order), row.tensors, strict=True))
    if known is None and (swap := _misplaced(averages, tensors)):
        raise _unknown(origin, f"the one in the place of {swap[0]!r} looks like {swap[1]!r}")
    return {key: averages[owner] for key, owner in owners.items() if owner in averages}


def _unknown(origin: Path, cause: str) -> CheckpointError:
    return CheckpointError(
        f"{origin} keeps its EMA tensors without names, in the optimizer's order, and {cause}. "
        "Pass load_weights the model and optimizer=, built with the same groups as in training."
    )


def _recorded_order(row: Nameless, tensors: dict[str, Stored]) -> list[str] | None:
    """An optimizer that was given `named_parameters()` stores the names."""
    names = [name for group in row.groups for name in children(group.get("param_names")).values()]
    return names if names and all(name in tensors for name in names) else None


def _given_order(row: Nameless, hints: Hints, origin: Path) -> list[str] | None:
    given = [len(group) for group in hints.groups]
    stored = [len(children(group.get("params"))) for group in row.groups]
    if given and any(stored) and given != stored:
        raise _unknown(origin, f"that had groups of {stored} parameters, not {given}")
    return [key for group in hints.groups for key in group] or None


def _infer_order(row: Nameless, parameters: dict[str, Stored]) -> list[str] | None:
    shapes = [tensor.shape for tensor in row.tensors]
    by_shape = defaultdict(list)
    for key, tensor in parameters.items():
        by_shape[tensor.shape].append(key)
    if len(set(shapes)) == len(shapes) and all(len(by_shape[shape]) == 1 for shape in shapes):
        return [by_shape[shape][0] for shape in shapes]
    if len(row.groups) > 1:
        return None
    # One group follows the model's order, less what was frozen. If matching from the front and
    # from the back agree, there is no other way to match.
    forward = _match(shapes, parameters.items())
    backward = _match(shapes[::-1], reversed(parameters.items()))[::-1]
    return forward if forward == backward and len(forward) == len(shapes) else None


def _match(shapes: list[tuple[int, ...]], parameters: Iterable[tuple[str, Stored]]) -> list[str]:
    keys: list[str] = []
    for key, tensor in parameters:
        if len(keys) < len(shapes) and tensor.shape == shapes[len(keys)]:
            keys.append(key)
    return keys


def _misplaced(averages: dict[str, Stored], live: dict[str, Stored]) -> tuple[str, str] | None:
    """Two keys of one shape, where the first's average is far nearer to the second's weights."""
    by_shape = sorted(averages, key=lambda key: live[key].shape)
    for _, group in itertools.groupby(by_shape, lambda key: live[key].shape):
        keys = list(group)
        if len(keys) > 1:
            distance = torch.cdist(_samples(averages, keys), _samples(live, keys), p=1)
            own = distance.diagonal()
            for i, j in (distance < _MARGIN * torch.minimum(own[:, None], own)).nonzero().tolist():
                return keys[i], keys[j]
    return None


def _samples(tensors: dict[str, Stored], keys: list[str]) -> torch.Tensor:
    values = (tensors[key].read().flatten() for key in keys)
    return torch.stack(
        [v[:: len(v) // _SAMPLE + 1].real.to(torch.float64, copy=True) for v in values]
    )
