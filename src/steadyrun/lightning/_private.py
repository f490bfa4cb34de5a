"""Every private name of Lightning that steadyrun relies on."""

from __future__ import annotations

import builtins
import copy
import dataclasses
import importlib
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch
from torch.optim.swa_utils import SWALR

from steadyrun import _torch_private
from steadyrun._nested import StateDict
from steadyrun._trainers import Patches, require_known
from steadyrun.dist import Team

TESTED = (2, 5), (2, 6)
_METHODS = {  # that `Internals.wrap` offers
    "fit": "_fit_impl",
    "choose_checkpoint": "_checkpoint_connector._select_ckpt_path",
    "take_signals": "_signal_connector.register_signal_handlers",
    "log": "_logger_connector.log_metrics",
    "load_data": "fit_loop.setup_data",
    "start_training": "fit_loop.on_run_start",
    "start_epoch": "fit_loop.on_advance_start",
    "epoch": "fit_loop.advance",
    "batch": "fit_loop.epoch_loop.advance",
    "end_epoch": "fit_loop.on_advance_end",
    "end_training": "fit_loop.on_run_end",
    "validate": "fit_loop.epoch_loop.val_loop.run",
}
_LOGGER = (
    "_callback_metrics",
    "_logged_metrics",
    "_progress_bar_metrics",
    "_first_loop_iter",
    "_current_fx",
)
_RUNNING = ("value", "cumulated_batch_size", "_update_count", "_forward_cache", "has_reset")
_ATTRIBUTES = (
    "fit_loop._combined_loader",
    "fit_loop._data_fetcher",
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop.on_iteration_done",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop.val_loop._combined_loader",
    "fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch",
    "fit_loop.epoch_loop.val_loop._seen_batches_per_dataloader",
    *(f"_logger_connector.{name}" for name in _LOGGER),
)
# What a ModelCheckpoint has to know of its earlier saves, beyond its state_dict().
CHECKPOINT_MEMORY = (
    "_last_global_step_saved",
    "_last_checkpoint_saved",
    "_defer_save_until_validation",
)
AVERAGING_MEMORY = ("_latest_update_epoch", "_accumulate_grad_batches")


def package_of(trainer: object) -> ModuleType:
    """The same code comes in two packages, whose classes do not mix."""
    for kind in type(trainer).__mro__:
        package = kind.__module__.removesuffix(".trainer.trainer")
        if package in ("lightning.pytorch", "pytorch_lightning"):
            return importlib.import_module(package)
    raise TypeError(
        f"The second argument must be a Lightning Trainer, not a {type(trainer).__name__}. Write "
        "sr.lightning.fit(run, trainer, model)."
    )


class Internals:
    def __init__(self, trainer: Any, patches: Patches) -> None:
        self.trainer, self.pl, self._patches = trainer, package_of(trainer), patches
        library = self.pl.__name__.partition(".")[0].replace("_", "-")
        names = [*_METHODS.values(), *_ATTRIBUTES]
        require_known(library, self.pl.__version__, TESTED, trainer, names)
        self._fit_loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._val_loop = self._epoch_loop.val_loop

    def wrap(self, **arounds: Callable[..., Any]) -> None:
        for event, around in arounds.items():
            path, _, name = _METHODS[event].rpartition(".")
            owner = attrgetter(path)(self.trainer) if path else self.trainer
            self._patches.wrap(owner, name, around)

    @property
    def is_done(self) -> bool:
        return bool(self._fit_loop.done)

    @property
    def is_last_batch(self) -> bool:
        return bool(self._epoch_loop.batch_progress.is_last_batch)

    @property
    def validates_by_the_clock(self) -> bool:
        return getattr(self.trainer, "_val_check_time_interval", None) is not None

    # Data.

    @property
    def training_data(self) -> Any:
        """A CombinedLoader, even around one loader."""
        return self._fit_loop._combined_loader

    @property
    def training_mode(self) -> str:
        return str(self.training_data._mode)

    def as_batch(self, parts: list[Any]) -> Any:
        """One batch of each training loader, in the shape that the script gave the loaders in."""
        return torch.utils._pytree.tree_unflatten(parts, self.training_data._spec)

    def fetch_from(self, fetcher: object) -> None:
        self._fit_loop._data_fetcher = fetcher

    @property
    def validation_loaders(self) -> list[Any]:
        return list(getattr(self._val_loop._combined_loader, "flattened", ()))

    def load_validation_data(self) -> None:
        self.trainer.validating = True
        if self.trainer.enable_validation and self._val_loop._combined_loader is None:
            self._val_loop.setup_data()
        self.trainer.training = True

    def end_validation_workers(self) -> None:
        if self._val_loop._combined_loader is not None:
            self._val_loop._combined_loader.reset()

    # Counters.

    def counters(self) -> dict[str, Any]:
        counters: StateDict = self._fit_loop.state_dict()
        return counters | {"state_dict": {}}  # the loaders' positions, which the feed has

    def set_counters(self, counters: dict[str, Any]) -> None:
        self._fit_loop.load_state_dict(copy.deepcopy(counters))
        # That marks a restart, for which Lightning would skip a validation or a scheduler's step.
        for loop in (self._fit_loop, self._epoch_loop, self._val_loop):
            loop.on_iteration_done()

    def return_to_epoch(self, at_its_start: dict[str, Any], *, has_begun: bool) -> None:
        """Lightning counts an epoch as complete when a limit ends it half way."""
        progress = self._fit_loop.epoch_progress
        progress.load_state_dict(copy.deepcopy(at_its_start["epoch_progress"]))
        if has_begun:
            progress.increment_ready()
            progress.increment_started()

    def forget_later_loaders(self) -> None:
        """After a rollback: those that were reloaded in an abandoned epoch are loaded anew."""
        if self._fit_loop._last_train_dl_reload_epoch > self.trainer.current_epoch:
            self._fit_loop._last_train_dl_reload_epoch = -math.inf
        if self._val_loop._last_val_dl_reload_epoch > self.trainer.current_epoch:
            self._val_loop._last_val_dl_reload_epoch = -math.inf

    def count_an_untrained_batch(self) -> None:
        """So that validation and the schedulers of an epoch still come in their turn."""
        loop = self._epoch_loop
        progress = loop.batch_progress
        progress.is_last_batch = self._fit_loop._data_fetcher.done
        progress.increment_ready()
        progress.increment_started()
        progress.increment_processed()
        if loop._num_ready_batches_reached():
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        progress.increment_completed()

    @contextmanager
    def as_validated(self) -> Iterator[None]:
        """WeightAveraging validates its average, and has swapped it out before that is logged."""
        kind = getattr(self.pl.callbacks, "WeightAveraging", ())
        with ExitStack() as swapped:
            for callback in (one for one in self.trainer.callbacks if isinstance(one, kind)):
                callback._swap_models(self.trainer.lightning_module)
                swapped.callback(callback._swap_models, self.trainer.lightning_module)
            yield

    def continue_averaging(self, callback: Any, state: StateDict) -> None:
        """StochasticWeightAveraging would start its scheduler anew, which moves the rates."""
        optimizer, device = self.trainer.optimizers[0], self.trainer.lightning_module.device
        groups = [dict(group) for group in optimizer.param_groups]
        scheduler = SWALR(optimizer, 0.0, anneal_strategy=callback._annealing_strategy)
        scheduler.load_state_dict(state["scheduler_state"])
        for group, values in zip(optimizer.param_groups, groups, strict=True):
            group.update(values)
        config = self.pl.utilities.types.LRSchedulerConfig(scheduler)
        self.trainer.lr_scheduler_configs[:] = [config]
        callback._swa_scheduler, callback._initialized = scheduler, True
        callback._average_model.to(callback._device or device)
        callback.n_averaged = torch.tensor(state["n_averaged"], device=device)

    # What `self.log` has gathered.

    def logged(self) -> dict[str, Any]:
        connector = self.trainer._logger_connector
        return {
            "results": {key: _result_state(one) for key, one in self._epoch_loop._results.items()},
            "logger": {name: getattr(connector, name) for name in _LOGGER},
            "validated": dict(self._val_loop._seen_batches_per_dataloader),
        }

    def set_logged(self, logged: dict[str, Any]) -> None:
        results, module = self._epoch_loop._results, self.trainer.lightning_module
        kinds = importlib.import_module(type(results).__module__)
        results.clear()
        for key, state in logged["results"].items():
            reduce_fx = getattr(builtins if state["is_builtin"] else torch, state["reduce_fx"])
            meta = kinds._Metadata(**state["meta"], reduce_fx=reduce_fx)
            meta.sync = kinds._Sync(fn=self.trainer.strategy.reduce, **state["sync"])
            meta.sync.group = _group_of(state["group"])
            result = results[key] = kinds._ResultMetric(meta, "value" in state["running"])
            result.to(module.device)
            vars(result).update(state["running"])
            if not result.is_tensor:
                result.value = module.get_submodule(meta.metric_attribute)
        if any(state["group"] for state in logged["results"].values()):
            self._take_the_scripts_groups()
        vars(self.trainer._logger_connector).update(logged["logger"])
        self._val_loop._seen_batches_per_dataloader.clear()
        self._val_loop._seen_batches_per_dataloader.update(logged["validated"])
        module._metric_attributes = None  # it holds the ids of another process's objects

    def _take_the_scripts_groups(self) -> None:
        """A restored `sync_dist_group` is known only by its ranks, until `self.log` names it."""
        results = self._epoch_loop._results

        def with_group(log: Callable[..., None], fx: str, name: str, *args: Any, **kw: Any) -> None:
            if (result := results.get(f"{fx}.{name}")) is not None:
                result.meta.sync.group = kw.get("sync_dist_group")
            log(fx, name, *args, **kw)

        if "log" not in vars(results):
            self._patches.wrap(results, "log", torch.compiler.disable(with_group))


def _ranks_of(group: Any) -> list[int] | None:
    is_group = isinstance(group, torch.distributed.ProcessGroup)
    return torch.distributed.get_process_group_ranks(group) if is_group else None


def _group_of(ranks: list[int] | None) -> Any:
    groups = _torch_private.process_groups(but=Team.LABEL) if ranks else ()
    return next((group for group in groups if _ranks_of(group) == ranks), None)


def _result_state(result: Any) -> StateDict:
    meta = {
        field.name: getattr(result.meta, field.name) for field in dataclasses.fields(result.meta)
    }
    sync, reduce_fx = meta.pop("_sync"), meta.pop("reduce_fx")
    names = _RUNNING if result.is_tensor else _RUNNING[2:]  # a torchmetrics value is the module's
    return {
        "meta": meta,
        "reduce_fx": reduce_fx.__name__,
        "is_builtin": reduce_fx in (min, max, sum),
        "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
        "group": _ranks_of(sync.group),
        "running": {name: getattr(result, name) for name in names if hasattr(result, name)},
    }
