"""Logged values on their way to rows. Tensors stay on their device until a whole batch can move."""

from __future__ import annotations

import numbers
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from steadyrun._tensors import whole
from steadyrun.metrics._history import Row

Values = dict[int, dict[str, list[Any]]]  # by step and key, as often as each was logged


class Pending:
    def __init__(self) -> None:
        self.values: Values = {}
        self._under_way = _Shipment({})

    def add(self, step: int, values: Mapping[str, object], *, replace: bool) -> None:
        new = {}
        for key, value in values.items():
            new[key] = [_checked(key, value)]
        if new and (row := self.values.setdefault(step, new)) is not new:
            for key, logged in new.items():
                if replace or key not in row:
                    row[key] = logged
                else:
                    row[key] += logged

    def copy(self) -> Pending:
        """What is pending now. Taking from the copy leaves this as it is."""
        other = Pending()
        other.values = {
            step: {key: list(logged) for key, logged in row.items()}
            for step, row in (self._under_way.arrive() | self.values).items()
        }
        return other

    def take(self, *, wait: bool = True) -> Values:
        """What is pending, as plain numbers.

        Without `wait`, that only sets off for the host, and what set off last time is returned.
        """
        values, self.values = self.values, {}
        earlier, latest = self._under_way, _Shipment(values)
        self._under_way = _Shipment({}) if wait else latest
        return earlier.arrive() | (latest.arrive() if wait else {})


class _Shipment:
    """Values that move to the host in one transfer for each device and dtype."""

    def __init__(self, values: Values) -> None:
        self._values = values
        batches: dict[object, list[tuple[list[Any], int]]] = defaultdict(list)
        for row in values.values():
            for logged in row.values():
                for index, value in enumerate(logged):
                    if isinstance(value, torch.Tensor):
                        batches[value.device, value.dtype].append((logged, index))
        self._batches = []
        for places in batches.values():
            stacked = torch.stack([logged[index] for logged, index in places])
            on_host = stacked.to("cpu", non_blocking=stacked.is_cuda)
            copied = stacked.is_cuda and torch.cuda.current_stream(stacked.device).record_event()
            self._batches.append((places, on_host, copied))

    def arrive(self) -> Values:
        for places, on_host, copied in self._batches:
            if copied:
                copied.synchronize()
            for (logged, index), number in zip(places, on_host.tolist(), strict=True):
                logged[index] = int(number) if isinstance(number, bool) else number
        return self._values


def _checked(key: object, value: object) -> object:
    if not isinstance(key, str) or key == "step":
        raise ValueError(f"run.log cannot take the key {key!r}: use text other than 'step'.")
    if type(value) is torch.Tensor and not value.ndim and not value.dtype.is_complex:
        return value.detach().clone()  # the caller may go on to change it in place
    if type(value) in (float, int):
        return value
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        if value.ndim:
            if any(length != 1 for length in value.shape):
                raise ValueError(
                    f"run.log({key}=...) got values of shape {tuple(value.shape)}, but takes one "
                    "number. Reduce them first, as with .mean(), or log each under its own key."
                )
            value = value.reshape(())
        if not isinstance(value, torch.Tensor):
            value = value.item()
        elif not value.is_complex():
            return whole(value).detach().clone()
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise TypeError(
        f"run.log({key}=...) got a {type(value).__name__}, but takes a real number or a 0-dim "
        "tensor. Log each number under its own key, and text with sr.console.info."
    )


def averaged(by_rank: Sequence[Values], *, exact: bool = False) -> list[Row]:
    merged, *others = by_rank
    for values in others:
        for step, row in values.items():
            for key, logged in row.items():
                merged.setdefault(step, {}).setdefault(key, []).extend(logged)
    rows = []
    for step in sorted(merged):
        means: Row = {"step": step}
        for key, logged in merged[step].items():
            means[key] = logged[0] if len(logged) == 1 else mean(logged, exact=exact)
        rows.append(means)
    return rows


def mean(values: list[float], *, exact: bool) -> float:
    """An `exact` one is the same in any order, and with all values repeated."""
    # A rate that every rank logs alike must not pick up a rounding error.
    if values.count(values[0]) == len(values):
        return values[0]
    return float(statistics.mean(values)) if exact else sum(values) / len(values)
