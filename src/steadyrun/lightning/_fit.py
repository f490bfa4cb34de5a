"""`fit`: Lightning's loop, with a session's step protocol at its joints.

Lightning's own restart logic is never used. It believes that it starts afresh, and once
`on_train_start` is over, its state is put where the run stopped.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from steadyrun._data import Step
from steadyrun._run import Run, open_session
from steadyrun._session import Data, Session
from steadyrun._tensors import fingerprint
from steadyrun._trainers import Driver, Patches, RolledBack, require_a_run
from steadyrun.lightning import _refusals
from steadyrun.lightning._batches import Fetcher, Unread
from steadyrun.lightning._files import LostWork, keep_from_real_files
from steadyrun.lightning._private import Internals
from steadyrun.lightning._state import Progress, objects_of, optimization_of

if TYPE_CHECKING:
    import lightning.pytorch
    import pytorch_lightning

Method = Callable[..., Any]


def fit(
    run: Run,
    trainer: lightning.pytorch.Trainer | pytorch_lightning.Trainer,
    model: Any,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: Any = None,
    ckpt_path: None = None,
    **kwargs: Any,
) -> None:
    """`trainer.fit(model, ...)`, which goes on from the run's newest checkpoint, if it has one.

    A step of the run is one batch, with the validation and the hooks that follow it. A `run` that
    is not open yet is opened once Lightning has started its processes, and closed at the end.

    >>> with sr.Run("runs/a", cfg) as run:  # doctest: +SKIP
    ...     sr.lightning.fit(run, trainer, model, datamodule=data)
    """
    require_a_run(run, "sr.lightning.fit(run, trainer, model)")
    with Patches() as patches:
        inside = Internals(trainer, patches)
        _refusals.refuse_the_trainer(inside, open_session(run), ckpt_path)
        bridge = _Bridge(run, inside, patches)
        try:
            trainer.fit(model, train_dataloaders, val_dataloaders, datamodule, **kwargs)
        except BaseException as caught:
            error = KeyboardInterrupt() if isinstance(caught, _Interrupt) else caught
            if bridge.is_training:  # the step is half done, even if the script goes on
                bridge.session.fail(error)
            if error is caught:
                raise
            raise error from None


class _Interrupt(BaseException):
    """Carries Ctrl-C past Lightning, which would kill the other ranks and exit with status 1."""


class _Skipped(BaseException):
    """Carries a batch that a rollback has left out past Lightning's training step."""


class _Bridge:
    session: Session
    _driver: Driver

    def __init__(self, run: Run, inside: Internals, patches: Patches) -> None:
        self._run, self._inside, self._trainer, self._patches = run, inside, inside.trainer, patches
        self.is_training = False
        patches.wrap(inside.trainer.strategy, "setup_environment", self._open)
        inside.wrap(
            fit=self._fit,
            choose_checkpoint=lambda *_, **__: None,  # it would look for its own under Slurm
            take_signals=lambda _: None,
            log=self._log,
            load_data=self._load_data,
            start_training=self._start_training,
            start_epoch=self._start_epoch,
            epoch=self._epoch,
            batch=self._batch,
            validate=self._validate,
            end_epoch=self._end_epoch,
            end_training=self._end_training,
        )

    def _fit(self, fit: Method, *args: Any, **kwargs: Any) -> None:
        try:
            fit(*args, **kwargs)
        except KeyboardInterrupt as error:
            raise _Interrupt from error

    def _open(self, join_ranks: Method) -> None:
        join_ranks()
        _refusals.refuse_the_module(self._inside, self._trainer.lightning_module)
        session = open_session(self._run) or open_session(self._patches.enter_context(self._run))
        assert session is not None
        self.session = session
        if session.options.is_rehearsal:
            keep_from_real_files(self._inside, session.options.dir, self._patches)

    def _load_data(self, load: Method) -> None:
        inside, strategy = self._inside, self._trainer.strategy
        measured: list[Unread] = []

        def stand_in(process: Method, loader: Any) -> Unread:
            measured.append(Unread(process(loader)))
            return measured[-1]

        with Patches() as patches:
            patches.wrap(strategy, "process_dataloader", stand_in)
            load()
        if measured:
            inside.fetch_from(Fetcher(inside, self._next_step))

    def _start_training(self, run_hooks: Method) -> None:
        inside, trainer = self._inside, self._trainer
        inside.load_validation_data()  # later, its random draws would fall into another step
        run_hooks()
        progress = self._progress = Progress(inside)
        epochs, steps = (None if n == -1 else n for n in (trainer.max_epochs, trainer.max_steps))
        objects, total = objects_of(inside, progress), _batches_in_all(trainer)
        self.is_training = True
        has_bar = trainer.progress_bar_callback is not None
        self._driver = Driver(
            self.session,
            objects,
            partial(optimization_of, trainer),
            max_epochs=epochs,
            max_steps=steps,
            total=total,
            has_bar=has_bar,
        )
        self._lost_work = LostWork(inside, self.session, self._patches)
        self._take_up()

    def _take_up(self) -> None:
        """Where the run stands, at the start or after a rollback."""
        self._lost_work.look()
        if not self._driver.loop.is_over:
            self._go_on(has_begun=False)
            self._inside.forget_later_loaders()

    def _go_on(self, *, has_begun: bool) -> None:
        """After a restore. If the run had ended, a higher limit has reopened it."""
        progress = self._progress
        if progress.has_ended:
            progress.has_ended = self._trainer.should_stop = False
        if self._driver.loop.epoch_steps:
            self._inside.return_to_epoch(progress.at_epoch_start, has_begun=has_begun)

    def _start_epoch(self, run_hooks: Method) -> None:
        if not self._driver.begin_epoch():
            raise StopIteration  # Lightning leaves its loop on this
        if self._driver.repeats_epoch_start:  # the hooks see what they saw the first time
            self._inside.set_counters(self._progress.at_epoch_start)
        self._progress.at_epoch_start = self._inside.counters()
        run_hooks()

    def _next_step(self, data: Data, cap: int | None) -> Step | None:
        driver = self._driver
        if not driver.loop.has_pass:
            driver.enter_pass(data, cap)
            self._go_on(has_begun=True)
        if (step := driver.next_step()) is not None and driver.is_skipped:
            raise _Skipped
        return step

    def _epoch(self, train: Method) -> None:
        with suppress(RolledBack):  # `_end_epoch` comes next, and finds no epoch under way
            train()

    def _batch(self, train: Method, fetcher: Fetcher) -> None:
        try:
            train(fetcher)
        except _Skipped:
            step = self._driver.loop.current
            fetcher.done = step is None or step.epoch_end
            self._inside.count_an_untrained_batch()

    def _validate(self, validate: Method) -> Any:
        if self.is_training:
            self._driver.loop.meets = True  # one rank alone may log the best key
            self._inside.end_validation_workers()  # persistent ones carry their generators along
        return validate()

    def _log(self, log: Method, metrics: Mapping[str, Any], step: int | None = None) -> None:
        log(metrics, step)
        if not (metrics and self.is_training):
            return
        # The session copies the weights that earn a best score. A validation batch logs with a
        # `step`, while an average is still in place.
        best, inside = self.session.options.best, self._inside
        is_score = best is not None and best.key in metrics and self._trainer.validating
        with inside.as_validated() if is_score and step is None else nullcontext():
            self.session.log({key: value for key, value in metrics.items() if key != "step"})

    def _end_epoch(self, run_hooks: Method) -> None:
        inside, driver = self._inside, self._driver
        if driver.loop.in_epoch:
            run_hooks()
            is_last = self._progress.has_ended = inside.is_done
            with suppress(RolledBack):
                return driver.end_epoch(is_last=is_last, has_more_data=not inside.is_last_batch)
        self._take_up()

    def _end_training(self, run_hooks: Method) -> None:
        self._driver.leave()
        self.is_training = False
        module, session = self._trainer.lightning_module, self.session
        trained = fingerprint(module.state_dict())
        run_hooks()
        # Weight averaging puts its result into the model only now.
        if any(session.team.exchange(fingerprint(module.state_dict()) != trained)):
            self._driver.save_the_result()


def _batches_in_all(trainer: Any) -> int | None:
    """As far as that can be told. With manual optimization, a batch may be any number of steps."""
    each, group = trainer.num_training_batches, trainer.accumulate_grad_batches
    totals = [each * trainer.max_epochs] if trainer.max_epochs > 0 else []
    if trainer.max_steps > 0 and trainer.lightning_module.automatic_optimization:
        if each == math.inf:
            totals.append(trainer.max_steps * group)
        else:
            epochs, steps = divmod(trainer.max_steps, math.ceil(each / group))
            totals.append(epochs * each + steps * group)
    total = min(totals, default=math.inf)
    return None if total == math.inf else int(total)
