"""Every micro-batch starts from the step's buffers, and the first one's changes are kept."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn

from steadyrun._tensors import raw_bytes

# A buffer's number, dtype, shape and bytes. Those pickle ten times sooner than a small tensor.
Changes = list[tuple[int, torch.dtype, tuple[int, ...], bytes]]


class Buffers:
    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self._slots = [
            (layer, name, buffer, buffer.detach().clone())
            for layer in layers
            for name, buffer in layer.named_buffers(recurse=False, remove_duplicate=False)
        ]

    def changes(self) -> Changes:
        found: Changes = []
        for number, (layer, name, _, before) in enumerate(self._slots):
            now = getattr(layer, name)
            if now is not None and (now.dtype != before.dtype or not torch.equal(now, before)):
                found.append((number, now.dtype, tuple(now.shape), bytes(raw_bytes(now.detach()))))
        return found

    def put_back(self) -> None:
        for layer, name, buffer, before in self._slots:
            if getattr(layer, name) is not buffer:
                setattr(layer, name, buffer)
            _assign(buffer, before)

    def apply(self, changes: Changes) -> None:
        for number, dtype, shape, data in changes:
            values = torch.empty(shape, dtype=dtype, device="cpu")
            raw_bytes(values)[:] = data
            _assign(self._slots[number][2], values)


def _assign(buffer: torch.Tensor, values: torch.Tensor) -> None:
    if (buffer.shape, buffer.dtype) != (values.shape, values.dtype):
        buffer.data = values.to(buffer.device, copy=True)
    elif 0 not in buffer.stride() or buffer.numel() < 2:  # an expanded one cannot be written to
        buffer.data.copy_(values)
