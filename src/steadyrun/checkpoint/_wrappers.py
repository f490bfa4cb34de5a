"""Names inside a model, without the segments that wrappers add."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from steadyrun.checkpoint._strip import WRAPPERS

# `module` is an ordinary name too, so it is judged by its parent.
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def cleaner(model: nn.Module) -> Callable[[str], str]:
    """A function from the dotted name of a tensor or submodule to its name without wrappers."""
    modules = dict(model.named_modules(remove_duplicate=False))
    parallel = {_without_wrapped(name) for name, m in modules.items() if isinstance(m, _PARALLEL)}
    if not parallel and not any(name.rpartition(".")[2] in WRAPPERS for name in modules):
        return str

    def clean(name: str) -> str:
        segments = _without_wrapped(name)
        return ".".join(
            segment
            for depth, segment in enumerate(segments)
            if segment != "module" or segments[:depth] not in parallel
        )

    return clean


def _without_wrapped(name: str) -> tuple[str, ...]:
    return tuple(segment for segment in name.split(".") if segment and segment not in WRAPPERS)
