"""`train`: the Trainer's loop, with a session's step protocol at its joints.

The Trainer's own resume is never used. It believes that it starts afresh, and once
`on_train_begin` is over, its state is put where the run stopped.
"""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import send_to_device  # type: ignore[import-untyped]
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import TrainOutput

from steadyrun._run import Run, open_session
from steadyrun._session import Data, Session
from steadyrun._trainers import Driver, Patches, RolledBack, require_a_run
from steadyrun.errors import CheckpointError
from steadyrun.transformers import _private
from steadyrun.transformers._refusals import refuse_the_trainer
from steadyrun.transformers._state import Progress, objects_of, optimization_of

Method = Callable[..., Any]
_EVENTS = (
    *("on_train_begin", "on_epoch_begin", "on_step_begin"),
    *("on_step_end", "on_epoch_end", "on_log"),
)
_CLOCKS = ("_runtime", "_per_second", "_preparation_time", "_compilation_time")


def train(
    run: Run,
    trainer: Trainer,
    resume_from_checkpoint: bool | None = None,
    *args: Any,
    **kwargs: Any,
) -> TrainOutput:
    """`trainer.train()`, which goes on from the run's newest checkpoint, if it has one.

    A step of the run is one of the Trainer's, with the evaluation and the callbacks that follow it.
    A `run` that is not open yet is opened, and closed at the end.

    >>> with sr.Run("runs/b", cfg) as run:  # doctest: +SKIP
    ...     result = sr.transformers.train(run, trainer)
    """
    require_a_run(run, "sr.transformers.train(run, trainer)")
    _private.require_a_known_trainer(trainer)
    with Patches() as patches:
        session = open_session(run) or open_session(patches.enter_context(run))
        assert session is not None
        refuse_the_trainer(trainer, session, resume_from_checkpoint)
        bridge = _Bridge(trainer, session, patches)
        try:
            output: TrainOutput = trainer.train(*((None, *args) if args else ()), **kwargs)
        except BaseException as error:
            if bridge.is_training:  # the step is half done, even if the script goes on
                session.fail(error)
            raise
        if not bridge.has_ended:
            raise _private.has_its_own_loop(trainer)
    return output


class _Bridge:
    _driver: Driver

    def __init__(self, trainer: Any, session: Session, patches: Patches) -> None:
        self._trainer, self._session, self._patches = trainer, session, patches
        self._data: Data | None = None
        self._epoch: _private.Epoch | None = None
        self._batches_done = 0  # in this epoch
        self._has_trained = self._has_skipped = False  # since this epoch was begun or taken up
        self.is_training = self.has_ended = False
        patches.wrap(trainer, "get_train_dataloader", self._note_loader)
        _private.wrap_loop(trainer, patches, epoch=self._run_epoch, end=self._end_training)
        for event in _EVENTS:
            patches.wrap(trainer.callback_handler, event, getattr(self, f"_{event}"))
        # Persistent workers would carry their generators from one evaluation into the next.
        patches.set(trainer.args, "dataloader_persistent_workers", False)
        if session.options.is_rehearsal:
            self._keep_from_real_files()
        elif session.options.is_redirected:
            self._keep_from_other_runs()

    def _keep_from_other_runs(self) -> None:
        """They would overwrite and prune this one's checkpoints, and load its best as theirs."""
        args, ours = self._trainer.args, self._session.options.dir.resolve()
        if args.save_strategy != "no" and not Path(args.output_dir).resolve().is_relative_to(ours):
            self._patches.set(args, "output_dir", str(Path(args.output_dir, ours.name)))

    def _keep_from_real_files(self) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        self._patches.set(trainer.args, "output_dir", str(self._session.options.dir / "trainer"))
        self._patches.set(trainer.args, "push_to_hub", False)
        reports = "transformers.integrations."
        others = [one for one in handler.callbacks if not type(one).__module__.startswith(reports)]
        self._patches.set(handler, "callbacks", others)

    def _note_loader(self, get_loader: Method) -> Any:
        """The Trainer only measures what this returns. The feed reads."""
        if self._data is not None:
            return get_loader()
        accelerator, args = self._trainer.accelerator, self._trainer.args
        made_from: dict[int, Any] = {}

        def note(prepare: Method, loader: Any, *more: Any, **options: Any) -> Any:
            made_from[id(prepared := prepare(loader, *more, **options))] = loader
            return prepared

        with Patches() as patches:
            patches.wrap(accelerator, "prepare_data_loader", note)
            prepared = get_loader()
        # Within Accelerate's loader, a resume would have to read the epoch again up to its place.
        plain, ranks = made_from.get(id(prepared)), args.world_size
        if plain is not None and (ranks == 1 or _can_be_dealt_out(plain, accelerator)):
            self._data = Data(plain, args.gradient_accumulation_steps)
        else:
            self._data = Data(prepared, args.gradient_accumulation_steps, sharded=ranks > 1)
        return prepared

    def _on_train_begin(
        self, tell: Method, args: TrainingArguments, state: TrainerState, control: TrainerControl
    ) -> Any:
        if self._data is None:
            raise _private.has_its_own_loop(self._trainer)
        control = tell(args, state, control)
        self._progress = Progress(self._trainer)
        objects, steps = objects_of(self._trainer, self._progress), state.max_steps
        self.is_training = True
        self._driver = Driver(
            self._session,
            objects,
            partial(optimization_of, self._trainer),
            max_epochs=None,
            max_steps=steps,
            total=steps,
            has_bar=not args.disable_tqdm,
        )
        if self._driver.is_resumed:
            self._patches.set(args, "eval_on_start", False)
        return control

    @property
    def _is_at_limit(self) -> bool:
        state, loop = self._trainer.state, self._driver.loop
        epochs = loop.epochs_done + (loop.current is not None)
        return bool(state.global_step >= state.max_steps or epochs >= state.num_train_epochs)

    def _on_epoch_begin(
        self, tell: Method, args: TrainingArguments, state: TrainerState, control: TrainerControl
    ) -> Any:
        if self._is_at_limit or not self._driver.begin_epoch():
            return control
        if self._driver.repeats_epoch_start:  # the callbacks see what they saw the first time
            self._progress.set_counters(self._progress.at_epoch_start)
        self._progress.at_epoch_start = self._progress.counters()
        return tell(args, state, control)

    def _run_epoch(self, run_epoch: Method, **arguments: Any) -> None:
        """All that remain, since after a rollback the Trainer's own count would run out."""
        loop, trainer = self._driver.loop, self._trainer
        while loop.in_epoch and self._data is not None:
            try:
                self._one_epoch(run_epoch, _private.Epoch(arguments), self._data)
            except RolledBack:
                trainer.control = TrainerControl()
            self._epoch = None
            if not loop.is_over:
                begin = trainer.callback_handler.on_epoch_begin
                trainer.control = begin(trainer.args, trainer.state, trainer.control)
        trainer.control.should_training_stop = True

    def _one_epoch(self, run_epoch: Method, epoch: _private.Epoch, data: Data) -> None:
        driver, loop, trainer = self._driver, self._driver.loop, self._trainer
        driver.enter_pass(data)
        done, group = loop.epoch_steps or 0, trainer.args.gradient_accumulation_steps
        self._epoch, self._batches_done, self._has_trained = epoch, done * group, False
        self._has_skipped = False
        before_last = range(loop.step + 1, loop.step + epoch.steps - done)
        absent = done + driver.skipped_among(before_last)
        with _private.without_the_empty_epoch_warning(lambda: self._has_skipped):
            run_epoch(**epoch.rest(loop.epoch, self._batches(epoch), absent, group))
        self._epoch, stops = None, trainer.control.should_training_stop
        driver.end_epoch(is_last=stops or self._is_at_limit, has_more_data=stops)

    def _batches(self, epoch: _private.Epoch) -> Iterator[Any]:
        trainer, device = self._trainer, self._trainer.args.device
        move = partial(send_to_device, device=device, non_blocking=trainer.accelerator.non_blocking)
        while (step := self._driver.next_step()) is not None:
            self._batches_done += len(step.payload)
            if self._driver.is_skipped:
                self._has_skipped = True
                _private.count_an_untrained_step(trainer)
                trainer.state.epoch = step.epoch + self._batches_done / epoch.batches
                if trainer.state.global_step >= trainer.state.max_steps:
                    trainer.control.should_training_stop = True
                    return
            else:
                self._has_trained = True
                yield from step.payload if device.type == "cpu" else move(step.payload)
            if step.epoch_end:
                return
        trainer.control.should_epoch_stop = True

    def _on_step_begin(self, tell: Method, *arguments: Any) -> Any:
        if self._epoch is None:
            raise _private.has_its_own_loop(self._trainer)
        return tell(*arguments)

    def _on_step_end(
        self, tell: Method, args: TrainingArguments, state: TrainerState, control: TrainerControl
    ) -> Any:
        assert self._epoch is not None
        # The Trainer has counted a resumed epoch's batches from 0.
        state.epoch = self._driver.loop.epoch + self._batches_done / self._epoch.batches
        control = tell(args, state, control)
        step = self._driver.loop.current
        control.should_epoch_stop |= step is not None and step.epoch_end  # a stream's is unknown
        return control

    def _on_epoch_end(
        self, tell: Method, args: TrainingArguments, state: TrainerState, control: TrainerControl
    ) -> Any:
        if not self._has_trained:  # the Trainer has taken its skipped steps for an empty dataset
            control.should_training_stop = state.global_step >= state.max_steps
        return tell(args, state, control)

    def _on_log(
        self,
        tell: Method,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, Any],
    ) -> Any:
        if self.is_training:
            scalars = {key: value for key, value in logs.items() if isinstance(value, numbers.Real)}
            self._session.log(
                {k: v for k, v in scalars.items() if k != "step" and not k.endswith(_CLOCKS)}
            )
        return tell(args, state, control, logs)

    def _end_training(self, end: Method, *arguments: Any, **options: Any) -> Any:
        self._driver.leave()
        self.is_training, self.has_ended = False, True
        args, best = self._trainer.args, self._trainer.state.best_model_checkpoint
        if args.load_best_model_at_end and best is not None and not os.path.isdir(best):
            raise CheckpointError(
                f"Training is finished and saved, but load_best_model_at_end needs {best}, which "
                "is gone. Restore that folder; or turn the option off, and if the Run has best=, "
                "call sr.load_weights(run.dir, model, at='best')."
            )
        return end(*arguments, **options)


def _can_be_dealt_out(loader: Any, accelerator: Any) -> bool:
    """Whether each rank's batches are those that the feed would give it from the plain loader."""
    is_usual = not (accelerator.split_batches or accelerator.dispatch_batches)
    has_own_batches = loader.batch_size is None
    return is_usual and not has_own_batches and not isinstance(loader.dataset, IterableDataset)
