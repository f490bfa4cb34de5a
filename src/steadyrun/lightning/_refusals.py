"""What a resume could not repeat, refused before the first step."""

from __future__ import annotations

import inspect
from typing import Any

from steadyrun._session import Session
from steadyrun.errors import UsageError
from steadyrun.lightning._private import Internals


def refuse_the_trainer(inside: Internals, session: Session | None, ckpt_path: object) -> None:
    """Before Lightning starts any process."""
    trainer, strategies = inside.trainer, inside.pl.strategies
    strategy = trainer.strategy
    if ckpt_path is not None:
        raise UsageError(
            "The run resumes by itself, so leave out ckpt_path. To start from that file's weights, "
            f"call sr.load_weights({str(ckpt_path)!r}, model) first."
        )
    is_plain = isinstance(strategy, (strategies.SingleDeviceStrategy, strategies.DDPStrategy))
    shards = (
        strategies.DeepSpeedStrategy,
        strategies.XLAStrategy,
        strategies.SingleDeviceXLAStrategy,
    )
    if not is_plain or isinstance(strategy, shards):
        raise UsageError(
            f"{type(strategy).__name__} keeps state where steadyrun cannot restore it exactly. Use "
            "one device, or strategy='ddp'."
        )
    if strategy.launcher is not None and not hasattr(strategy.launcher, "cluster_environment"):
        raise UsageError(
            "This strategy trains in spawned copies of the process, which a Run cannot follow. "
            "Use strategy='ddp' in a script, or devices=1."
        )
    if session is not None and session.team.size != trainer.world_size:
        raise UsageError(
            f"The Run is open with {session.team.size} process(es), but the trainer has "
            f"{trainer.world_size}. Under torchrun or srun, make devices and num_nodes match. To "
            "let Lightning start the processes, leave out the `with`, and pass a Run that is not "
            "open yet: sr.lightning.fit(sr.Run(...), trainer, ...)."
        )
    if inside.validates_by_the_clock:
        raise UsageError(
            "With a duration as val_check_interval, the machine's speed decides the results. Give "
            "a number of batches, or a fraction of the epoch."
        )
    if trainer.reload_dataloaders_every_n_epochs > 1:
        raise UsageError(
            "A resume could not rebuild a loader that an earlier epoch made. Set "
            "reload_dataloaders_every_n_epochs to 1 or 0."
        )


def refuse_the_module(inside: Internals, module: Any) -> None:
    """Once the module has added its own callbacks."""
    known = inside.pl.callbacks
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise UsageError(
            "This training_step fetches for itself from `dataloader_iter`, so no step ends at a "
            "known place in the data. Let it take a batch."
        )
    for callback in inside.trainer.callbacks:
        name = type(callback).__name__
        if isinstance(callback, (known.BatchSizeFinder, known.LearningRateFinder)):
            raise UsageError(
                f"{name} would search again at each start. Run Lightning's Tuner once, and put "
                "what it finds into the config."
            )
        if isinstance(callback, known.ModelPruning):
            raise UsageError(
                f"{name} rebuilds layers during training, which a resume would not repeat. Prune "
                "between two calls of sr.lightning.fit, in the same Run."
            )
