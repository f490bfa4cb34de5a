"""What a step does to the model: its losses, its gradients before any clipping, and the weights."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import torch

from steadyrun import _torch_private
from steadyrun._check._inspector._values import (
    WORST_FIRST,
    flaw_between,
    flaw_in,
    numbers,
    tensors_in,
)
from steadyrun._tensors import fingerprint, is_lazy, is_sharded
from steadyrun._tracking import Registry
from steadyrun.checkpoint import cleaner

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Backward:
    """Sees every backward pass of the process, which is never put back as it was.

    No hook of torch's comes after the ranks' gradients are averaged, and before they are clipped.
    """

    def __init__(self) -> None:
        self.begin_step({}, None)
        backward, scale = torch.autograd.backward, torch.amp.GradScaler.scale
        before, after = torch.compiler.disable(self._before), torch.compiler.disable(self.measure)
        note_scale = torch.compiler.disable(self._note_scale)
        self._depth = 0  # a checkpointed layer runs a pass within the pass

        def watched_backward(tensors: Any, *arguments: Any, **keywords: Any) -> None:
            before(tensors)
            self._depth += 1
            try:
                backward(tensors, *arguments, **keywords)
            finally:
                self._depth -= 1
            after()

        def watched_scale(scaler: Any, outputs: Any) -> object:
            note_scale(scaler)
            return scale(scaler, outputs)

        torch.autograd.backward = watched_backward
        torch.amp.GradScaler.scale = watched_scale  # type: ignore[method-assign,assignment]

    def begin_step(
        self, parameters: dict[str, torch.Tensor], watch: Callable[[Any], None] | None
    ) -> None:
        """Only the gradients of `parameters` are measured. `watch` gets each loss."""
        self._parameters, self._watch = parameters, watch
        self._norms: dict[str, tuple[int, torch.Tensor]] = {}
        self.losses: list[str] = []
        self.has_bad_loss = False
        self.scale: float | None = None

    def _note_scale(self, scaler: Any) -> None:
        if scaler.is_enabled():
            self.scale = scaler.get_scale()

    def _before(self, tensors: object) -> None:
        if self._watch is not None:
            self._watch(tensors)
        if not self._depth and isinstance(tensors, torch.Tensor):
            self.losses.append(fingerprint(numbers(tensors)))
            self.has_bad_loss |= flaw_in(tensors) is not None

    def measure(self) -> None:
        """A later pass adds to a gradient, unless the optimizer has used it, as in a GAN."""
        for name, parameter in () if self._depth else self._parameters.items():
            version = _torch_private.version(parameter)
            if parameter.grad is not None and self._norms.get(name, (version,))[0] == version:
                wide = torch.float32 if parameter.is_mps else torch.float64
                norm = torch.linalg.vector_norm(numbers(parameter.grad), dtype=wide)
                self._norms[name] = version, norm / (self.scale or 1.0)

    def norms(self) -> dict[str, tuple[float, int]]:
        """Of this rank's part of each gradient, and how many parts there are."""
        if not self._norms and not self.losses:  # the script has set the gradients itself
            self.measure()
        return {
            name: (norm.item(), _shards(self._parameters[name]))
            for name, (_, norm) in self._norms.items()
        }


def _shards(tensor: Any) -> int:
    if not is_sharded(tensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return prod(size for size, placement in sizes if not placement.is_replicate())


class Weights:
    """A weight may stay as it was when the loop began: a mask of -inf is no divergence."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._at_first = self._read()[0]

    def look(self) -> tuple[str | None, str]:
        """The first that is no longer finite, and a hash of all."""
        flaws, bits = self._read()
        worse = (name for name, flaw in flaws.items() if flaw < self._at_first.get(name, 9))
        return next(worse, None), bits

    def _read(self) -> tuple[dict[str, int], str]:
        weights = {name: numbers(one) for name, one in self._all().items() if not is_lazy(one)}
        weights = {n: one for n, one in weights.items() if _can_be_read(one)}
        # All the work is queued before any result is read, so the device is waited for once.
        ends = [torch.stack(torch.aminmax(one)) for one in weights.values()]
        sums = [one.view(_INTEGERS[one.element_size()]).sum() for one in weights.values()]
        flaws = zip(weights, (flaw_between(*pair.tolist()) for pair in ends), strict=True)
        ranked = {name: WORST_FIRST.index(flaw) for name, flaw in flaws if flaw}
        return ranked, fingerprint([total.item() for total in sums])

    def _all(self) -> dict[str, torch.Tensor]:
        found = trained(self._registry)
        for root, model in self._registry.objects().items():
            if isinstance(model, torch.nn.Module):
                clean = cleaner(model)
                for path, module in model.named_modules():
                    own = dict[str, torch.Tensor](module.named_parameters(path, recurse=False))
                    if getattr(module, "track_running_stats", False):
                        own.update(module.named_buffers(path, recurse=False))
                    for name, one in own.items():
                        found.setdefault(f"{root}.{clean(name)}", one)
        return found


def trained(registry: Registry) -> dict[str, torch.Tensor]:
    """Also the tensors that a script tracks as they are, and updates by hand."""
    found = registry.trained_parameters()
    known = set(map(id, found.values()))
    for root, held in registry.objects().items():
        if isinstance(held, (torch.Tensor, dict, list)):
            loose = ((name, one) for name, one in tensors_in(held, root) if id(one) not in known)
            found |= {name: one for name, one in loose if one.requires_grad and one.is_leaf}
    return found


def _can_be_read(weight: torch.Tensor) -> bool:
    is_plain = type(weight) is torch.Tensor and not weight.is_meta  # unlike a quantized one
    return is_plain and weight.is_floating_point() and weight.numel() > 0
