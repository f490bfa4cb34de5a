"""Every private name of the Trainer that steadyrun relies on.

Its running loss is not among them: `Progress` stores any attribute that training changes.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import transformers

from steadyrun._trainers import Patches, require_known
from steadyrun.errors import UsageError

TESTED = (5, 3), (5, 27)
_EPOCH_ARGUMENTS = {"epoch", "train_dataloader", "steps_in_epoch", "num_update_steps_per_epoch"}


def require_a_known_trainer(trainer: object) -> None:
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(
            f"The second argument must be a transformers.Trainer, not a {type(trainer).__name__}. "
            "Write sr.transformers.train(run, trainer)."
        )
    names = "_run_epoch", "_finalize_training"
    require_known("transformers", transformers.__version__, TESTED, trainer, names)
    if not inspect.signature(transformers.Trainer._run_epoch).parameters.keys() >= _EPOCH_ARGUMENTS:
        raise has_its_own_loop(trainer)


def has_its_own_loop(trainer: object) -> UsageError:
    return UsageError(
        f"{type(trainer).__name__} has a training loop that steadyrun does not know, and so could "
        "not resume exactly. Use a trainer that keeps transformers.Trainer's loop, or write the "
        "loop with run.steps."
    )


def wrap_loop(
    trainer: Any, patches: Patches, *, epoch: Callable[..., None], end: Callable[..., Any]
) -> None:
    patches.wrap(trainer, "_run_epoch", epoch)
    patches.wrap(trainer, "_finalize_training", end)


def count_an_untrained_step(trainer: Any) -> None:
    """It keeps its number, but has no part in the mean of the next logged loss."""
    trainer.state.global_step += 1
    trainer._globalstep_last_logged += 1


@contextmanager
def without_the_empty_epoch_warning(has_skipped: Callable[[], bool]) -> Iterator[None]:
    """The Trainer takes an epoch of skipped steps for an empty dataset, and says that it stops."""

    def is_shown(record: logging.LogRecord) -> bool:
        return not (has_skipped() and "not to be a single sample" in str(record.msg))

    logger = logging.getLogger("transformers.trainer")
    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


class Epoch:
    """The arguments of one call of `_run_epoch`."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments
        self.batches: int = arguments["steps_in_epoch"]  # for a stream, all that are allowed
        self.steps: int = arguments["num_update_steps_per_epoch"]

    def rest(self, number: int, batches: object, steps_done: int, group: int) -> dict[str, Any]:
        """To the Trainer, a resumed epoch is a short one."""
        return self._arguments | {
            "epoch": number,
            "train_dataloader": batches,
            "steps_in_epoch": self.batches - steps_done * group,
            "num_update_steps_per_epoch": self.steps - steps_done,
        }
