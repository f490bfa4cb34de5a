"""Keeps weights that are no longer finite out of the checkpoints."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from steadyrun._tensors import Leaf, Snapshot, is_lazy, local_part
from steadyrun._tracking import Registry
from steadyrun.errors import DivergedError

_FINITE, _INFINITE, _NAN = range(3)
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Health:
    """A weight may stay as it was when the loop began: a mask of -inf is no divergence."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._at_first: dict[str, int] = {}

    def note_start(self, snapshot: Snapshot) -> None:
        keys = self._weights_in(snapshot)
        found: dict[str, int] = {}
        for leaf in (leaf for leaf in snapshot.leaves if leaf.key in keys):
            found[leaf.key] = max(_worst(leaf.tensor), found.get(leaf.key, _FINITE))
        # Memory that was never written may hold NaN, but not in every weight.
        self._at_first = {} if set(found.values()) == {_NAN} else found

    def check_for(
        self, snapshot: Snapshot, step: int, advice: Callable[[int], str], prefix: str = ""
    ) -> Callable[[Sequence[Leaf]], None]:
        """Call this before `snapshot` is copied. The check reads the copy, in the background."""
        keys, at_first = self._weights_in(snapshot), self._at_first

        def check(leaves: Sequence[Leaf]) -> None:
            for leaf in leaves:
                name = leaf.key.removeprefix(prefix)
                if leaf.key in keys and (worst := _worst(leaf.tensor)) > at_first.get(name, 0):
                    raise _diverged(name, worst, step, advice(step))

        return check

    def _weights_in(self, snapshot: Snapshot) -> set[str]:
        weights = list(self._registry.trained_parameters().values())
        for module in self._registry.modules():
            weights += module.parameters()
            norms = (m for m in module.modules() if getattr(m, "track_running_stats", False))
            weights += (buffer for norm in norms for buffer in norm.buffers(recurse=False))
        places = {_place(weight) for weight in weights if not is_lazy(weight)}
        return {
            leaf.key for leaf in snapshot.leaves if _place(leaf.tensor) in places or leaf.learns
        }


def _place(tensor: torch.Tensor) -> object:
    local = local_part(tensor)
    return (local.device, local.data_ptr()) if local.layout == torch.strided else None


def _worst(tensor: torch.Tensor) -> int:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point() or not tensor.numel():
        return _FINITE
    if tensor.element_size() == 1:  # float8 has no reductions
        tensor = tensor.half()
    if not tensor.is_cpu:
        tensor = torch.stack(torch.aminmax(tensor.detach())).cpu()  # NaN wins on either side
    # By NumPy, since torch would start a pool of threads that takes the cores from training. It has
    # no bfloat16; but as integers, the bits of floats are ordered: finite, infinite, NaN.
    integer = _INTEGERS[tensor.element_size()]
    bits = tensor.detach().resolve_neg().view(integer).numpy()
    negative = int(bits.view(f"u{bits.itemsize}").max()) - 2 ** (8 * bits.itemsize - 1)
    highest = max(int(bits.max()), negative)
    infinity = torch.tensor(math.inf, dtype=tensor.dtype, device="cpu").view(integer).item()
    return _NAN if highest > infinity else _INFINITE * (highest == infinity)


def _diverged(name: str, worst: int, step: int, advice: str) -> DivergedError:
    return DivergedError(
        f"Training has diverged: at step {step}, {name} holds "
        f"{'NaN' if worst == _NAN else 'an infinity'}, so that step is not saved. {advice}"
    )
