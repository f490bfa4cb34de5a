"""A step's batches on one rank: which samples they hold, and which of those are not finite."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import Subset, default_collate

from steadyrun._check._inspector._values import flaw_in, flaw_of, numbers, tensors_in
from steadyrun._check._replay._orders import MINUS_INFINITY
from steadyrun._data import Drawn
from steadyrun.dist import Team


class Batches:
    def __init__(self, drawn: list[tuple[Any, list[Drawn]]], *, are_zipped: bool) -> None:
        """Make this before the script has the batches, which it may change in place."""
        self.samples: list[dict[str, Any]] = []
        self._flaws: list[tuple[dict[str, Any], Drawn, list[Any]]] = []
        for number, (batch, origins) in enumerate(drawn):
            for index, origin in enumerate(origins):
                place = {"batch": number, "loader": index}
                path = f"batch[{index}]" if are_zipped else "batch"
                self._add(batch[index] if are_zipped else batch, origin, place, path)

    def _add(self, batch: object, origin: Drawn, place: dict[str, int], path: str) -> None:
        parts = dict(tensors_in(batch, path, objects=True))
        indices = positions = whole = None
        if origin.reread is None:
            names = positions = _positions(origin, parts.values())
        else:
            plain = _plain(origin.indices)
            names = indices = plain if isinstance(plain, list) and _is_many(origin) else [plain]
            whole = _beneath_subsets(origin.loader.dataset, indices)
        self.samples.append(
            place | {"indices": indices, "positions": positions, "whole_dataset_indices": whole}
        )
        for part, tensor in parts.items():
            if value := flaw_of(tensor):
                flaw = place | {"part": part, "value": value, "rows": _rows(tensor, value)}
                self._flaws.append((flaw, origin, names))

    @property
    def flaws(self) -> list[dict[str, object]]:
        return [flaw for flaw, _, _ in self._flaws]

    def flaws_by_sample(self) -> list[dict[str, object]]:
        """This may read the dataset again, so no step may follow."""
        known: dict[object, list[int] | None] = {}
        found = []
        for flaw, origin, names in self._flaws:
            if len(names) == 1:
                places: list[int] | None = [0]
            elif getattr(origin.loader, "collate_fn", None) is default_collate:
                places = [row for row in flaw["rows"] if row < len(names)]
            elif (key := (id(origin), flaw["value"] == MINUS_INFINITY)) in known:
                places = known[key]
            else:
                places = known[key] = _before_collating(origin, flaw["value"])
            found.append(flaw | {"samples": [names[i] for i in places] if places else None})
        return found


def save(payload: object, team: Team, file: str) -> list[str]:
    """On all ranks. Several make a list of theirs. It returns warnings, and lets the step go on."""
    stream, warnings = io.BytesIO(), []
    try:
        torch.save(payload, stream)
    except Exception as error:
        stream, warnings = io.BytesIO(), [f"The batch cannot be saved: {error}"]
    if (each := team.collect(stream.getvalue())) and all(each):
        batches = [torch.load(io.BytesIO(data), "cpu", weights_only=False) for data in each]
        torch.save(batches if team.size > 1 else batches[0], file)
    return warnings


def _is_many(origin: Drawn) -> bool:
    """Without batching, an index is one sample's; unless it is a list, as from a BatchSampler."""
    return origin.loader.batch_sampler is not None or not isinstance(origin.indices, tuple)


def _plain(index: object) -> Any:
    if hasattr(index, "tolist"):
        return index.tolist()
    if isinstance(index, (list, tuple, range)):
        return list(map(_plain, index))
    return index if isinstance(index, (int, str)) else repr(index)


def _positions(origin: Drawn, tensors: Iterable[torch.Tensor]) -> list[int]:
    """Only what `default_collate` has made shows how short a last batch is."""
    size = count = getattr(origin.loader, "batch_size", None) or 1
    if getattr(origin.loader, "collate_fn", None) is default_collate:
        count = next((len(tensor) for tensor in tensors if tensor.ndim), size)
    first = (origin.offset - 1) * size
    return list(range(first, first + min(count, size)))


def _beneath_subsets(dataset: Any, indices: list[Any]) -> list[int] | None:
    if not isinstance(dataset, Subset) or not all(type(index) is int for index in indices):
        return None
    while isinstance(dataset, Subset):
        dataset, indices = dataset.dataset, [_plain(dataset.indices[i]) for i in indices]
    return indices


def _rows(tensor: torch.Tensor, flaw: str) -> list[int]:
    if not tensor.ndim or tensor.layout != torch.strided or tensor.is_nested:
        return []
    values = numbers(tensor).reshape(len(tensor), -1)
    is_bad = values.isneginf() if flaw == MINUS_INFINITY else values.isnan() | values.isposinf()
    rows: list[int] = is_bad.any(1).nonzero().flatten().tolist()
    return rows


def _before_collating(origin: Drawn, flaw: str) -> list[int] | None:
    """A `collate_fn` may sort, pack or transpose, so a row of its batch says nothing."""

    def spoilt(each: Iterable[object], view: Callable[[Any], Any]) -> list[int]:
        harmless = (None,) if flaw == MINUS_INFINITY else (None, MINUS_INFINITY)
        return [i for i, one in enumerate(each) if flaw_in(view(one), objects=True) not in harmless]

    loader = origin.loader
    with suppress(Exception):  # as from a dataset that works only in a worker
        if origin.reread is not None and loader.batch_sampler is None:
            return spoilt(origin.indices, lambda index: loader.dataset[[index]])
        if origin.reread is not None and isinstance(samples := origin.reread(), list):
            alone = lambda sample: loader.collate_fn([sample])  # noqa: E731
            return spoilt(samples, lambda sample: sample) or spoilt(samples, alone)
    return None
