"""A loop with `microbatches=`: what the session does so that no rank count shows in its bits."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from steadyrun import console, seeding
from steadyrun._changes import is_allowed
from steadyrun._data import Step
from steadyrun._format import Phase
from steadyrun._microbatches import MicroStep, Trained, refuse_what_would_differ
from steadyrun._session._loop import Loop
from steadyrun._tensors import whole
from steadyrun._tracking import Registry
from steadyrun.dist import Team
from steadyrun.errors import UsageError


class Microbatches:
    def __init__(
        self,
        registry: Registry,
        team: Team,
        device: torch.device,
        fail: Callable[[BaseException], None],
    ) -> None:
        self._registry, self._team, self._device, self._fail = registry, team, device, fail
        self.step: MicroStep | None = None
        self._trained = Trained()
        self._checked: Loop | None = None
        self._logged_outside: dict[str, object] = {}
        self._warned: set[str] = set()
        self._threads: int | None = None  # a new phase takes those of the one before
        self._undo = ExitStack()

    def set_threads(self, loop: Loop, stored: Phase | None, allowed: list[str]) -> None:
        """A sum on the CPU depends on the thread count, and only torchrun makes that 1."""
        asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        loop.threads = max(int(asked), 1) if asked.isdecimal() else 1
        why = "Set OMP_NUM_THREADS for more"
        earlier = (stored and stored.threads) or self._threads
        if earlier and not is_allowed("run.threads", allowed):
            loop.threads, why = earlier, "The run began so"
        self._threads = loop.threads
        if loop.threads != (before := torch.get_num_threads()):
            self._undo.callback(torch.set_num_threads, before)
            torch.set_num_threads(loop.threads)
            console.info("With microbatches=, torch uses %d thread(s). %s.", loop.threads, why)

    def check(self, loop: Loop) -> None:
        """On all ranks together, after the restore."""
        if loop is self._checked or loop.microbatches is None:
            return
        if loop.layout.is_split:
            raise UsageError(
                "microbatches= needs a whole model on every rank, as with DDP or FSDP2. Under "
                "tensor or pipeline parallelism, use accumulate= instead."
            )
        if own := self._registry.per_rank():
            raise UsageError(
                f"Each rank has its own {own[0]}, so the process count would show in it. With "
                "microbatches=, track only what all ranks share; or use accumulate= instead."
            )
        refuse_what_would_differ(self._find(loop), self._team, loop.microbatches)
        self._checked = loop

    def _find(self, loop: Loop) -> Trained:
        objects = self._registry.objects()
        held = (v for one in objects.values() for v in _values(one) if torch.is_tensor(v))
        tensors = [*self._registry.optimized(), *(v for v in held if v.requires_grad and v.is_leaf)]
        modules = [*self._registry.modules(), *(wrapper.ddp for wrapper in loop.wrappers)]
        return Trained(modules, tensors, objects, self._capture)

    def _capture(self, name: str) -> object:
        with self._registry.captured([name]) as states:
            return states[name]

    def begin_step(self, loop: Loop, step: Step) -> None:
        if step.epoch_start or self.step is None:
            self._trained = self._find(loop)
        self.pause()
        seed = seeding.derive(loop.seed, "micro-batch", loop.step)
        self.step = MicroStep(
            self._trained,
            self._team,
            self._device,
            seed,
            step.size,
            self._fail,
            is_first=self.step is None,
        )

    def counts(self, values: Mapping[str, object]) -> bool:
        """Whether what the script logs now is to be recorded."""
        if self.step is not None and not self.step.is_inside and self._team.size > 1:
            self._logged_outside |= values
        return self.step is None or not self.step.is_filler

    def end_step(self) -> None:
        """On all ranks together."""
        if self.step is None:
            return
        self.step.require_a_whole_step()
        if self._team.connected:
            self._refuse_unlike_metrics()
        self._logged_outside.clear()

    def _refuse_unlike_metrics(self) -> None:
        """A plain number may be a time, and is let pass."""
        mine = {k: (torch.is_tensor(v), _text(v)) for k, v in self._logged_outside.items()}
        views = self._team.exchange(mine)
        for key, (is_tensor, text) in views[0].items():
            if any(view.get(key, (is_tensor, text))[1] != text for view in views):
                message = (
                    f"{key!r} is logged outside the loop over sr.accumulate, and differs between "
                    "the ranks, so it depends on the process count. If it comes from the "
                    "micro-batches, log it inside that loop: the step's row gets their mean."
                )
                if is_tensor:
                    raise UsageError(message)
                if key not in self._warned:
                    console.warn("%s", message)
                    self._warned.add(key)

    def pause(self) -> None:
        """Between loops, `sr.accumulate` works as it does without a run."""
        if self.step is not None:
            self.step.close()

    def close(self) -> None:
        self.pause()
        self.step, self._trained, self._checked = None, Trained(), None
        self._logged_outside.clear()
        self._undo.close()


def _values(obj: object) -> Any:
    return obj.values() if type(obj) is dict else [obj]


def _text(value: object) -> str:
    value = whole(value) if torch.is_tensor(value) else value
    return repr(value.item() if hasattr(value, "item") else value)
