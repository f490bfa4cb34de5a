"""`Run`, which only coordinates: the attempt, the resume and the loop do the work."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from types import TracebackType
from typing import Any

import torch

from steadyrun import paths
from steadyrun._numbers import seed_number, whole_number
from steadyrun._session import (
    Attempt,
    Cadence,
    Loop,
    Options,
    Resume,
    Wishes,
    count,
    duration,
    leave,
    left_unseen,
    patterns,
    plain_config,
    watch,
)
from steadyrun.errors import UsageError
from steadyrun.metrics import Best, checked_sinks
from steadyrun.schedule import FrequencyScheduler


class Run:
    """A training loop that can be killed, and ends with the same bits when it is run again.

    On entry it joins the process group under torchrun or srun, picks the device, locks `dir`, and
    seeds Python, NumPy and torch alike on every rank. Build the model inside the block.

    - `config`: a mapping, dataclass, argparse Namespace or OmegaConf object. A resume with another
      one is refused, unless `allow_change` (dotted names or globs) covers the differences.
    - `save_every`: a number of steps, a duration, or a `FrequencyScheduler`.
    - `keep`: how many of the newest checkpoints stay. The best and the kept ones are extra.
    - `best`: `"min:key"` or `"max:key"`. Each new best value checkpoints its step.
    - `time_limit`: save and stop once the process is this old.
    - `fork_from`: a checkpoint or run that a new folder starts from.
    - `log_to`: further sinks for metrics: `"tensorboard"`, or functions that take a row.
    - `watchdog`: if no step finishes in this time, show every thread's stack and exit.

    >>> import torch, steadyrun as sr
    >>> with sr.Run("runs/first", {"lr": 0.1}, save_every=2) as run:
    ...     model = torch.nn.Linear(4, 1)
    ...     opt = torch.optim.SGD(model.parameters(), lr=0.1)
    ...     run.track(model=model, opt=opt)
    ...     for x in run.steps(torch.utils.data.DataLoader(torch.randn(8, 4), 2), epochs=3):
    ...         loss = model(x).square().mean()
    ...         loss.backward(); opt.step(); opt.zero_grad()
    ...         run.log(loss=loss)
    >>> run.step
    12
    """

    def __init__(
        self,
        dir: str | os.PathLike[str],
        config: Any = None,
        *,
        seed: int = 0,
        save_every: int | str | timedelta | FrequencyScheduler = "10m",
        keep: int = 2,
        best: str | None = None,
        allow_change: str | Iterable[str] = (),
        time_limit: float | str | timedelta | None = None,
        fork_from: str | os.PathLike[str] | None = None,
        log_to: str | Iterable[str | Callable[[dict[str, Any]], object]] = (),
        watchdog: float | str | timedelta | None = None,
    ) -> None:
        self._options = Options(
            dir=Path(paths.absolute(dir)),
            config=plain_config(config),
            seed=seed_number(seed),
            cadence=Cadence.parse(save_every),
            keep=whole_number("keep", keep, 1),
            best=None if best is None else Best.parse(best),
            allow_change=patterns(allow_change),
            time_limit=None if time_limit is None else duration("time_limit", time_limit),
            fork_from=None if fork_from is None else Path(paths.absolute(fork_from)),
            log_to=checked_sinks(log_to),
            watchdog=None if watchdog is None else duration("watchdog", watchdog),
        )
        self._entered: Attempt | None = None
        self._cleanup: ExitStack | None = None

    def __enter__(self) -> Run:
        if self._cleanup is not None:
            raise UsageError("This Run is open already. Enter it once.")
        with ExitStack() as cleanup:
            self._entered = Attempt(self._options, cleanup)
            self._cleanup = cleanup.pop_all()
        self._resume: Resume | None = None
        self._loop: Loop | None = None
        self._batches: Callable[[], Generator[Any, None, None] | None] = lambda: None
        self._wishes = Wishes()
        return self

    @property
    def dir(self) -> Path:
        """The run's folder, or the one that `STEADYRUN_DIR` names instead."""
        return self._attempt().dir

    @property
    def device(self) -> torch.device:
        """This rank's device."""
        return self._attempt().device

    @property
    def resumed(self) -> bool:
        """Whether there is a checkpoint to go on from."""
        return self._attempt().found.meta is not None

    @property
    def step(self) -> int:
        """The step in progress, from 1. Outside the loop, the steps completed or restored."""
        return self._attempt().step

    @property
    def epoch(self) -> int:
        """The epoch in progress, from 0. Outside the loop, the epochs completed or restored."""
        self._attempt()
        if self._loop is not None:
            return self._loop.epoch
        return int(self._resume.meta.epoch) if self._resume and self._resume.meta else 0

    @property
    def epoch_start(self) -> bool:
        """True during an epoch's first step."""
        self._attempt()
        return bool(self._loop and self._loop.current and self._loop.current.epoch_start)

    @property
    def epoch_end(self) -> bool:
        """True during an epoch's last step."""
        self._attempt()
        return bool(self._loop and self._loop.current and self._loop.current.epoch_end)

    def track(self, /, **objects: Any) -> None:
        """Name what a checkpoint holds. Objects are restored in this order.

        Each has `state_dict` and `load_state_dict`; or is a tensor, array, generator, dict or list,
        which is restored in place; or comes from `sr.state`, `sr.per_rank` or `sr.trainable`.
        """
        attempt = self._open()
        if self._resume is not None:
            raise UsageError(
                f"run.track({', '.join(objects)}) came after run.steps() or run.restore() had "
                "begun, too late to be restored. Track everything before the loop."
            )
        for name, obj in objects.items():
            attempt.registry.add(name, obj)

    def restore(self) -> None:
        """Restore the tracked objects now, for code that needs their state before the loop."""
        self._begin_resume().objects()

    def steps(
        self,
        loader: Iterable[Any] | None = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        accumulate: int | None = None,
        sharded: bool = False,
    ) -> Iterator[Any]:
        """Restore the newest intact checkpoint, if any, and yield the batches that remain.

        `loader` is a DataLoader, or a tuple of them to zip; without one, step numbers are yielded.
        The loop ends after `epochs` or `steps`, whichever comes first. With neither it makes one
        pass, or without a loader goes on until `finish()`. With `accumulate=n`, each step is a
        list of up to n batches. `sharded=True` says that each rank's loader has its own share.
        """
        attempt = self._open()
        if self._loop is not None:
            raise UsageError(
                "run.steps() was called a second time, but a run has one loop. Give it epochs=N "
                "and look at run.epoch; a second phase or fold needs a Run of its own."
            )
        if loader is None and (epochs, accumulate) != (None, None):
            raise ValueError("epochs= and accumulate= need a loader. Without one, use steps=N.")
        if loader is not None and (epochs, steps) == (None, None):
            epochs = 1
        loop = Loop(
            attempt,
            loader,
            self._wishes,
            epochs=count("epochs", epochs, 0),
            steps=count("steps", steps, 0),
            accumulate=count("accumulate", accumulate, 1),
            sharded=sharded,
        )
        loop.prepare(self._begin_resume())
        self._loop = loop
        batches = watch(attempt, loop, self._wishes)
        self._batches = weakref.ref(batches)  # weakly, so that a `break` ends the loop at once
        return batches

    def every(self, n: int, *, last: bool = False) -> bool:
        """True on every n-th step and, with `last=True`, on the run's last."""
        step = self._attempt().step
        due = step % whole_number("n", n, 1) == 0 and step > 0
        if self._loop is not None:
            due = due or (last and self._loop.is_last_step)
            self._loop.meets |= due and self._options.best is not None
        return due

    def log(self, mapping: Mapping[str, Any] | None = None, **values: Any) -> None:
        """Record numbers or 0-dim tensors for this step, without waiting for the device.

        A key logged twice in a step, or on several ranks, is averaged. Outside the loop it updates
        the current step's row.
        """
        attempt = self._open()
        if mapping is not None:
            if not isinstance(mapping, Mapping):
                raise TypeError("run.log takes a dict or keywords, as in run.log(loss=loss).")
            values = {**mapping, **values}
        outside = self._loop is None or self._loop.current is None
        attempt.reporter.pending.add(attempt.step, values, replace=outside)
        if outside and attempt.team.size == 1 and attempt.reporter.is_open:
            attempt.reporter.flush()

    def request_save(self, keep: bool = False) -> None:
        """Ask for a checkpoint at the end of this step. With `keep=True` it is never pruned.

        After the loop, the last checkpoint is replaced as the `with` block ends.
        """
        self._open()
        self._wishes.save = True
        self._wishes.keep |= keep

    def finish(self) -> None:
        """Make this step the last, as in early stopping."""
        self._open()
        self._wishes.finish = True

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        attempt, cleanup = self._open(), self._cleanup or ExitStack()
        left_unseen(attempt, error)
        self._cleanup = None
        with cleanup:
            if (batches := self._batches()) is not None:
                batches.close()
            if self._loop is not None:
                self._loop.close()
            leave(attempt, self._resume, self._loop, self._wishes, error)

    def _attempt(self) -> Attempt:
        if self._entered is None:
            raise UsageError("This Run is not open yet. Use it as `with sr.Run(...) as run:`.")
        return self._entered

    def _open(self) -> Attempt:
        attempt = self._attempt()
        if self._cleanup is None:
            raise UsageError("This Run is closed. Move the call inside its `with` block.")
        return attempt

    def _begin_resume(self) -> Resume:
        attempt = self._open()
        self._resume = self._resume or Resume(attempt)
        return self._resume
