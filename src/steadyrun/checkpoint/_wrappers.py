"""Names inside a model, without the segments that wrappers add."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

# Children that only wrappers have. `module` is an ordinary name, so it is judged by its parent.
_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def cleaner(model: nn.Module) -> Callable[[str], str]:
    """A function from the dotted name of a tensor or submodule to its name without wrappers."""
    parallel = {
        _without_wrapped(name)
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, _PARALLEL)
    }

    def clean(name: str) -> str:
        segments = _without_wrapped(name)
        return ".".join(
            segment
            for depth, segment in enumerate(segments)
            if segment != "module" or segments[:depth] not in parallel
        )

    return clean


def _without_wrapped(name: str) -> tuple[str, ...]:
    return tuple(segment for segment in name.split(".") if segment and segment not in _WRAPPED)


def clean_names(model: nn.Module) -> dict[str, str]:
    """Each state-dict key, parameter name and buffer name of `model`, with its clean name."""
    names = [
        *model.state_dict(),
        *(name for name, _ in model.named_parameters(remove_duplicate=False)),
        *(name for name, _ in model.named_buffers(remove_duplicate=False)),
    ]
    clean = cleaner(model)
    return {name: clean(name) for name in names}
