"""`sr.trainable`: a module without the frozen weights that are still as the script built them."""

from __future__ import annotations

import torch

from steadyrun import _torch_private
from steadyrun._changes import Change
from steadyrun._nested import StateDict
from steadyrun._tensors import fingerprint, is_sharded, wait_for_gpus, whole
from steadyrun._threads import in_threads
from steadyrun._tracking._adapter import Surroundings
from steadyrun._tracking._markers import Trainable
from steadyrun._tracking._modules import ModuleAdapter
from steadyrun._tracking._stored import Stored
from steadyrun._wording import abridged
from steadyrun.errors import ChangeError


class TrainableAdapter(ModuleAdapter):
    adapts = Trainable
    kind = "trainable"

    def __init__(self, name: str, obj: Trainable, around: Surroundings) -> None:
        super().__init__(name, obj.model, around)
        self._left_out = self._frozen()  # one that has trained or changed never returns here
        self._built: dict[str, str] = {}  # hashes of whole tensors, as on any process count
        self._marks: dict[str, tuple[str, int]] = {}  # of this rank's parts

    def note_as_built(self) -> None:
        super().note_as_built()
        weights = self._left_out_weights()
        hashes = _hashes(weights)
        self._marks = _marks(weights, hashes)
        self._built = hashes | {
            k: fingerprint(whole(w)) for k, w in weights.items() if is_sharded(w)
        }

    def capture(self) -> StateDict:
        if self._marks:  # a write through `.data` shows in nothing but the bytes
            weights = self._left_out_weights()
            marks = _marks(weights, _hashes(weights))
            self._left_out -= {key for key, mark in marks.items() if mark != self._marks.get(key)}
        return self._stored_state()

    def notes(self) -> StateDict:
        left_out = {key: value for key, value in self._built.items() if key in self._left_out}
        return super().notes() | {"left_out": left_out}

    def check(self, stored: Stored) -> list[Change]:
        then = stored.notes["left_out"]
        missing = then.keys() - self._whole_state().keys()
        if missing:
            raise self.misfit([f"the frozen {key} is gone" for key in sorted(missing)])
        changes = [
            Change(self.name_of((key,)), then[key], now)
            for key, now in self._built.items()
            if then.get(key, now) != now
        ]
        if refused := [change.name for change in changes if not stored.is_named(change.name)]:
            is_glob_free = len(refused) > 3 and self.name not in stored.sections
            names = [*stored.allowed, *([f"{self.name}.*"] if is_glob_free else refused)]
            raise ChangeError(
                f"{self.name} was trained over other frozen weights: {abridged(refused, 3)}. "
                "sr.trainable does not store them, so build or load them as at the first start. "
                f"To go on over the new ones, pass allow_change={names!r}."
            )
        return changes + super().check(stored)

    def restore(self, stored: Stored) -> None:
        super().restore(stored)  # it has copied each weight onto itself, which is no change
        hashes = {key: content for key, (content, _) in self._marks.items()}
        self._marks = _marks(self._left_out_weights(), hashes)

    def _left_out_weights(self) -> dict[str, torch.Tensor]:
        self._left_out &= self._frozen()
        return {key: value for key, value in self._whole_state().items() if key in self._left_out}

    def _stored_state(self) -> StateDict:
        self._left_out &= self._frozen()
        return {k: value for k, value in self._whole_state().items() if k not in self._left_out}

    def _prepare(self, outline: StateDict, notes: StateDict) -> None:
        self._left_out -= outline.keys()
        frozen_then = set(notes["flags"]["frozen"])
        now_training = {k: value for k, value in self._stored_state().items() if k in frozen_then}
        super()._prepare(now_training | outline, notes)


def _hashes(weights: dict[str, torch.Tensor]) -> dict[str, str]:
    wait_for_gpus(weights.values())
    return dict(zip(weights, in_threads(fingerprint, list(weights.values())), strict=True))


def _marks(weights: dict[str, torch.Tensor], hashes: dict[str, str]) -> dict[str, tuple[str, int]]:
    """All ranks must agree that a sharded weight has changed, also one whose part has not."""
    return {
        key: (hashes[key], _torch_private.version(weight) if is_sharded(weight) else 0)
        for key, weight in weights.items()
    }
