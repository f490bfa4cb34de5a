"""The mean of a value over the ranks."""

import numbers
import zlib
from collections.abc import Callable, Mapping
from typing import Any, overload

import torch

from steadyrun.dist._ranks import get_world_size, has_peers
from steadyrun.errors import UsageError

_Path = tuple[str, ...]


@overload
def mean(value: torch.Tensor) -> torch.Tensor: ...
@overload
def mean(value: float) -> float: ...
@overload
def mean(value: Mapping[Any, object]) -> dict[Any, Any]: ...
def mean(value: object) -> Any:
    """The mean over ranks of a number, a tensor, or a dict of them, which may be nested.

    Every rank must call it, with the same keys and shapes. The input is left alone. Numbers come
    back as floats, and tensors detached, on their own device and, unless they hold integers, in
    their own dtype. The sum is taken in float64, so half precision cannot overflow.

    >>> mean({"loss": torch.tensor(0.5), "correct": 3})
    {'loss': tensor(0.5000), 'correct': 3.0}
    """
    leaves: dict[_Path, torch.Tensor] = {}

    def collect(path: _Path, leaf: object) -> None:
        leaves[path] = _as_float64(path, leaf)

    _map(collect, value)
    if has_peers("dist.mean()"):
        leaves = _average(leaves)
    return _map(lambda path, leaf: _like(leaf, leaves[path]), value)


def _map(function: Callable[[_Path, Any], object], value: object, path: _Path = ()) -> object:
    if isinstance(value, Mapping):
        return {key: _map(function, item, (*path, repr(key))) for key, item in value.items()}
    return function(path, value)


def _name(path: _Path) -> str:
    return "value" + "".join(f"[{key}]" for key in path)


def _as_float64(path: _Path, leaf: object) -> torch.Tensor:
    if isinstance(leaf, numbers.Real):
        return torch.tensor(float(leaf), dtype=torch.float64, device="cpu")
    if isinstance(leaf, torch.Tensor) and not leaf.is_complex():
        return leaf.detach().cpu().to(torch.float64, copy=True)
    raise TypeError(
        f"dist.mean() takes real numbers, tensors and dicts of them, but {_name(path)} is {leaf!r}."
    )


def _like(leaf: object, average: torch.Tensor) -> torch.Tensor | float:
    if not isinstance(leaf, torch.Tensor):
        return average.item()
    dtype = leaf.dtype if leaf.is_floating_point() else torch.get_default_dtype()
    return average.to(dtype, copy=True).to(leaf.device)


def _average(leaves: dict[_Path, torch.Tensor]) -> dict[_Path, torch.Tensor]:
    # Sorted, because ranks may have filled their dicts in different orders.
    shapes = {path: leaves[path].shape for path in sorted(leaves)}
    on_cpu = "cpu:" in torch.distributed.get_backend_config()
    device = "cpu" if on_cpu else torch.accelerator.current_accelerator()

    layout = ", ".join(f"{_name(path)} of shape {list(shape)}" for path, shape in shapes.items())
    code = zlib.crc32(layout.encode())
    extremes = torch.tensor([code, -code], device=device)
    torch.distributed.all_reduce(extremes, torch.distributed.ReduceOp.MAX)
    if extremes.sum() != 0:
        raise UsageError(
            f"dist.mean() needs the same keys and shapes on every rank, but they differ. "
            f"This rank has: {layout or 'an empty dict'}."
        )
    if not shapes:
        return {}

    flat = torch.cat([leaves[path].reshape(-1) for path in shapes]).to(device)
    torch.distributed.all_reduce(flat)
    parts = (flat.cpu() / get_world_size()).split([shape.numel() for shape in shapes.values()])
    return {path: part.view(shapes[path]) for path, part in zip(shapes, parts, strict=True)}
