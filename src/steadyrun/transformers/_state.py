"""What a checkpoint holds of a Trainer."""

from __future__ import annotations

import json
import re
from typing import Any

import torch
from transformers.trainer_callback import ExportableState

from steadyrun._nested import StateDict
from steadyrun._tracking import Companion, trainable
from steadyrun._trainers import Callbacks, Generators, Settings, unique_names

# Arguments that have no say in the results, or that are judged elsewhere: the limits, the seed,
# and what the optimizer holds. Any other is a setting, also a subclass's.
_NOT_SETTINGS = re.compile(
    r".*_dir|.*_token|(adam|do|hub|log|logging|save|trackio)?_.*|dataloader_(?!drop_last).*"
    r"|accelerator_config|dataset_num_proc|ddp_backend|ddp_timeout|debug|disable_tqdm"
    r"|eval_accumulation_steps|ignore_data_skip|learning_rate|load_best_model_at_end|local_rank"
    r"|max_steps|num_train_epochs|project|push_to_hub|report_to|run_name|seed|skip_memory_metrics"
    r"|restore_callback_states_from_checkpoint|resume_from_checkpoint|torch_empty_cache_steps"
    r"|weight_decay"
)
_COUNTERS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "best_metric",
    "best_global_step",
)
_DATA = {"train_dataset", "eval_dataset"}


def objects_of(trainer: Any, progress: Progress) -> dict[str, Any]:
    """By their names in the checkpoint, in the order in which they are restored."""
    model, arguments = trainer.model, trainer.args.to_dict()
    settings = {
        name: value for name, value in arguments.items() if not _NOT_SETTINGS.fullmatch(name)
    }
    objects = {
        "model": trainable(model) if hasattr(model, "peft_config") else model,
        **optimization_of(trainer),
        "trainer": Settings(settings),
        "validation": Generators(trainer.eval_dataset, trainer.data_collator),
    }
    plain = Callbacks()
    companions: dict[str, Companion] = {"progress": progress, "callbacks": plain}
    for name, callback in unique_names(trainer.callback_handler.callbacks):
        if isinstance(callback, ExportableState):
            companions[name] = Exportable(callback)
        elif not type(callback).__module__.startswith("transformers."):  # those only report
            plain.by_name[name] = callback
    for name, companion in companions.items():
        objects[name] = companion
        for key, part in companion.parts(objects).items():  # such as a frozen reference model
            objects[f"{name}.{key}"] = (
                trainable(part) if isinstance(part, torch.nn.Module) else part
            )
    return objects


def optimization_of(trainer: Any) -> dict[str, Any]:
    return {"opt": trainer.optimizer, "sched": trainer.lr_scheduler}


class Progress(Companion):
    """The Trainer's `state`, and what training changes in the Trainer itself or a subclass."""

    owner: Any

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self.at_epoch_start = self.counters()

    def attributes(self) -> StateDict:
        return {key: value for key, value in super().attributes().items() if key not in _DATA}

    def counters(self) -> dict[str, Any]:
        return {name: getattr(self.owner.state, name) for name in _COUNTERS}

    def set_counters(self, counters: dict[str, Any]) -> None:
        vars(self.owner.state).update(counters)

    def state_dict(self) -> StateDict:
        return {"counters": self.counters(), "at_epoch_start": self.at_epoch_start}

    def load_state_dict(self, state: StateDict) -> None:
        self.set_counters(state["counters"])
        self.at_epoch_start = state["at_epoch_start"]

    def notes(self) -> StateDict:
        state = self.owner.state
        history = json.dumps(state.log_history, default=_plain)  # as one value, since it is long
        return {"log_history": history, "best_model_checkpoint": state.best_model_checkpoint}

    def load_notes(self, notes: StateDict) -> None:
        self.owner.state.log_history[:] = json.loads(notes["log_history"])
        self.owner.state.best_model_checkpoint = notes["best_model_checkpoint"]


class Exportable(Companion):
    """A callback that names its own arguments and state."""

    owner: Any

    def state_dict(self) -> StateDict:
        state = self.owner.state()
        return {**state["args"], "attributes": state["attributes"]}

    def is_setting(self, key: object) -> bool:
        return key != "attributes"

    def load_state_dict(self, state: StateDict) -> None:
        for name, value in state["attributes"].items():
            setattr(self.owner, name, value)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
