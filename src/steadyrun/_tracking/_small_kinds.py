"""The kinds that differ from a plain object in a line or two."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from steadyrun._data import GENERATORS, get_state, set_state
from steadyrun._tracking._adapter import Adapter, Settings, named_values
from steadyrun._tracking._stored import Stored
from steadyrun.optim import EMA


class ScalerAdapter(Adapter):
    adapts = torch.amp.GradScaler
    kind = "scaler"
    follows_config = True


class EMAAdapter(Adapter):
    adapts = EMA
    kind = "ema"
    scope = "replica"
    follows_config = True
    obj: EMA

    def settings(self) -> Settings:
        return dict(named_values(self.capture() | {"weights": {}}))  # those are the model's

    def held(self) -> AbstractContextManager[object]:
        return self.obj._suspended()


class GeneratorAdapter(Adapter):
    adapts = GENERATORS
    kind = "generator"

    def capture(self) -> Any:
        return get_state(self.obj)

    def settings(self) -> Settings:
        return {}

    def restore(self, stored: Stored) -> None:
        set_state(self.obj, stored.read())
