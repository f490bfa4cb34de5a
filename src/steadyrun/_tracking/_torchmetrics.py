"""The running states of torchmetrics' metrics, which `state_dict()` leaves out by default.

They go into a module's notes, so that its weights load and export without them.
"""

from __future__ import annotations

import copy
import sys
from functools import cache
from typing import Any

import torch

from steadyrun import console
from steadyrun._changes import Change
from steadyrun._lazy import loaded_types
from steadyrun._nested import StateDict
from steadyrun._tracking._buffers import submodules
from steadyrun.checkpoint import cleaner

# A collection updates only one of the metrics that agreed after its first batch.
_GROUPING = ("_groups", "_groups_checked", "_state_is_copy")


def state(module: torch.nn.Module) -> StateDict:
    return {
        path: {"make": _make(metric), "values": {k: getattr(metric, k) for k in _keys(metric)}}
        for path, metric in _metrics(module).items()
    }


def rebuild_trackers(module: torch.nn.Module, stored: StateDict) -> None:
    """A MetricTracker has a metric for each round so far, numbered from 1."""
    if (library := sys.modules.get("torchmetrics")) is None:
        return
    for path, tracker in submodules(module).items():
        if isinstance(tracker, library.wrappers.MetricTracker):
            prefix = path and f"{path}."
            while tracker.n_steps and f"{prefix}{tracker.n_steps}" not in stored:
                delattr(tracker, str(tracker.n_steps))
            while f"{prefix}{tracker.n_steps + 1}" in stored:
                tracker.increment()


def own_attributes(module: torch.nn.Module) -> set[str]:
    """Those that this file restores or that are a metric's machinery, if it is one."""
    library = sys.modules.get("torchmetrics")
    if library is None or not isinstance(module, (library.Metric, library.MetricCollection)):
        return set()
    return {*_keys(module), *_machinery(library.SumMetric)}


@cache
def _machinery(plain_metric: type) -> list[str]:
    return list(vars(plain_metric()))


def changes(name: str, module: torch.nn.Module, stored: StateDict) -> list[Change]:
    """The metrics that are now of another class or shape, and so cannot take their state."""
    metrics, found = _metrics(module), []
    for path, then in stored.items():
        if (metric := metrics.get(path)) is not None and _make(metric)[:2] != then["make"][:2]:
            old, new = (f"{kind} {shapes}" for kind, shapes, _ in (then["make"], _make(metric)))
            found.append(Change(f"{name}.{path}" if path else name, old, new))
    return found


def load(name: str, module: torch.nn.Module, stored: StateDict, has_changes: bool) -> None:
    metrics = _metrics(module)
    for path, then in stored.items():
        metric = metrics.get(path)
        if metric is None or _make(metric) != then["make"]:
            console.warn(
                "The metric %s is not built as it was at the checkpoint, so its state is dropped.",
                f"{name}.{path}" if path else name,
            )
        elif not isinstance(metric, torch.nn.ModuleDict):
            for key, value in then["values"].items():
                on_cpu = isinstance(value, list) and metric.compute_on_cpu
                setattr(metric, key, _copied(value, "cpu" if on_cpu else metric.device))
            vars(metric)["_computed"] = None  # a trial pass may have left a result
        elif not has_changes:  # with other settings, other metrics may agree
            vars(metric).update(then["values"])


def _metrics(module: torch.nn.Module) -> dict[str, Any]:
    if not (kinds := loaded_types("torchmetrics", "Metric", "MetricCollection")):
        return {}
    clean = cleaner(module)
    return {clean(path): m for path, m in module.named_modules() if isinstance(m, kinds)}


def _keys(metric: torch.nn.Module) -> list[str]:
    keys = [*vars(metric).get("_defaults", ()), "_update_count", *_GROUPING]
    return [key for key in keys if hasattr(metric, key)]


def _make(metric: torch.nn.Module) -> list[object]:
    defaults = vars(metric).get("_defaults", {})
    shapes = {key: list(v.shape) if torch.is_tensor(v) else None for key, v in defaults.items()}
    return [type(metric).__name__, shapes, sorted(name for name, _ in metric.named_children())]


def _copied(value: object, device: torch.device | str) -> Any:
    """Metrics that shared a state would otherwise each add to it."""
    if isinstance(value, list):
        return [_copied(item, device) for item in value]
    return value.detach().to(device, copy=True) if torch.is_tensor(value) else copy.copy(value)
