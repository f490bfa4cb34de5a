"""An exponential moving average of a model's weights."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from steadyrun._lazy import loaded_types
from steadyrun._numbers import real_number, whole_number
from steadyrun._tensors import is_sharded
from steadyrun._torch_private import foreach_copy, foreach_lerp
from steadyrun._wording import abridged
from steadyrun.checkpoint import cleaner
from steadyrun.errors import CheckpointError, UsageError
from steadyrun.optim._slots import find_slots

_WIDENED_AT_ONCE = 2**24  # values; bounds the float32 scratch memory for a bf16 model


class EMA:
    """An exponential moving average of `model`'s weights, which starts from their present values.

    Floating-point parameters are averaged, in at least float32. Buffers, such as BatchNorm's
    statistics, and integer parameters are copied at each `update`. With `warmup`, update number n
    uses the decay `min(decay, (1 + n) / (10 + n))`. The model may be compiled, or wrapped in DDP or
    FSDP2, where each rank averages its own shards.

    `Run.track` can hold it. `decay` may be set at any time, and `updates` counts the updates.

    >>> model = nn.Linear(1, 1, bias=False)
    >>> _ = nn.init.zeros_(model.weight)
    >>> ema = EMA(model, decay=0.75)
    >>> _ = nn.init.ones_(model.weight)  # a training step
    >>> ema.update()
    >>> with ema.applied():
    ...     model.weight.item()
    0.25
    >>> model.weight.item()
    1.0
    """

    def __init__(self, model: nn.Module, decay: float = 0.999, *, warmup: bool = False) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, but is a {type(model).__name__}.")
        if not isinstance(warmup, bool):
            raise TypeError(f"warmup must be True or False, but is {warmup!r}.")
        self.decay = real_number("decay", decay, 0, 1)
        self.warmup = warmup
        self.updates = 0
        self._model = model
        self._sharded_modules = _sharded_modules(model)
        self._by_name = find_slots(model)
        self._slots = list({id(s): s for s in self._by_name.values() if s}.values())
        self._live_backup: list[Tensor] | None = None

    @property
    def is_applied(self) -> bool:
        """Whether the model holds the averaged weights now."""
        return self._live_backup is not None

    @torch.no_grad()
    def update(self) -> None:
        """Move the average towards the model. Call it after each optimizer step."""
        self._refuse_while_applied("update()")
        decay = real_number("decay", self.decay, 0, 1)
        if self.warmup:
            decay = min(decay, (2 + self.updates) / (11 + self.updates))
        # The fused kernels take tensors of one device and dtype.
        groups: dict[tuple[bool, torch.device, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
        masks = []
        for slot, (kept, live) in zip(self._slots, self._pairs(), strict=True):
            if slot.has_infinities:
                masks.append((kept, live))
            ours, theirs = groups.setdefault((slot.averaged, live.device, live.dtype), ([], []))
            ours.append(kept)
            theirs.append(live)
        for (averaged, _, _), (ours, theirs) in groups.items():
            if averaged:
                _move_towards(ours, theirs, 1 - decay)
            else:
                foreach_copy(ours, theirs)
        for kept, live in masks:  # between two infinities, lerp gives NaN
            kept.copy_(kept.where(kept.isfinite(), live))
        self.updates += 1

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average into the model for a `with` block; then the live weights are back.

        It holds one more copy of the weights meanwhile. Under FSDP2, every rank must enter it.
        """
        if self.is_applied:
            yield
            return
        try:
            self._put_average()
            yield
        finally:
            self._put_live()

    @contextlib.contextmanager
    def _suspended(self) -> Iterator[None]:
        """The opposite of `applied`, so that a checkpoint taken inside it gets the live weights."""
        if not self.is_applied:
            yield
            return
        try:
            self._put_live()
            yield
        finally:
            if not self.is_applied:
                self._put_average()

    def state_dict(self) -> dict[str, Any]:
        """The settings, the count and `"weights"`: the average, as a plain model's state dict."""
        weights: dict[str, object] = {}
        if not all(self._by_name.values()):  # the model has extra state, which is not averaged
            clean = cleaner(self._model)
            weights = {clean(key): value for key, value in self._model.state_dict().items()}
        weights |= {name: slot.kept for name, slot in self._by_name.items() if slot}
        return {
            "weights": weights,
            "updates": self.updates,
            "decay": self.decay,
            "warmup": self.warmup,
        }

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a `state_dict`, matching tensors by name. A refused one changes nothing."""
        self._refuse_while_applied("load_state_dict()")
        if missing := {"weights", "updates", "decay", "warmup"} - set(state):
            raise CheckpointError(f"This is not an EMA's state_dict: it lacks {sorted(missing)}.")
        weights = state["weights"]
        faults = [f"{name} is missing" for name in self._by_name if name not in weights]
        faults += [f"{name} is not in the model" for name in weights if name not in self._by_name]
        self._pairs()  # buffers that the model has resized take their new shapes
        for slot in self._slots:
            stored = weights.get(slot.name, slot.kept)
            if stored.shape != slot.kept.shape:
                faults.append(f"{slot.name} is {[*stored.shape]}, not {[*slot.kept.shape]}")
            elif is_sharded(stored) != is_sharded(slot.kept):
                faults.append(f"{slot.name} is sharded on one side only")
        if faults:
            raise CheckpointError(
                f"The stored EMA does not fit this model: {abridged(faults, 5, '; ')}. "
                "Build the model as it was when the EMA was saved."
            )
        self.updates, self.decay, self.warmup = (
            whole_number("updates", state["updates"]),
            real_number("decay", state["decay"], 0, 1),
            bool(state["warmup"]),
        )
        for slot in self._slots:
            slot.kept.copy_(weights[slot.name])

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        # After a no_grad pass FSDP2 keeps gathered weights, and would go on using them.
        for module in self._sharded_modules:
            module.reshard()
        return [slot.pair() for slot in self._slots]

    @torch.no_grad()
    def _put_average(self) -> None:
        pairs = self._pairs()
        self._live_backup = [live.clone() for _, live in pairs]
        for kept, live in pairs:
            live.copy_(kept)
        torch.clear_autocast_cache()

    @torch.no_grad()
    def _put_live(self) -> None:
        if self._live_backup is None:
            return
        for slot, (_, live), backup in zip(
            self._slots, self._pairs(), self._live_backup, strict=True
        ):
            if live.shape == backup.shape:
                live.copy_(backup)
            else:  # a buffer that evaluation resized, such as a cache
                setattr(slot.module, slot.attribute, backup)
        self._live_backup = None
        torch.clear_autocast_cache()

    def _refuse_while_applied(self, call: str) -> None:
        if self.is_applied:
            raise UsageError(
                f"EMA.{call} was called inside `with ema.applied():`, where the model holds the "
                "average. Move the call out of that block."
            )


def _move_towards(kept: list[Tensor], live: list[Tensor], weight: float) -> None:
    if all(ours.dtype == live[0].dtype for ours in kept):
        foreach_lerp(kept, live, weight)
        return
    start = size = 0
    for end, tensor in enumerate(live, 1):
        size += tensor.numel()
        if size >= _WIDENED_AT_ONCE or end == len(live):
            widened = [torch.empty_like(ours) for ours in kept[start:end]]
            foreach_copy(widened, live[start:end])
            foreach_lerp(kept[start:end], widened, weight)
            start, size = end, 0


def _sharded_modules(model: nn.Module) -> list[Any]:
    kinds = loaded_types("torch.distributed.fsdp", "FSDPModule")
    return [module for module in model.modules() if isinstance(module, kinds)]
