"""Tiny models and their Trainers, built from configs."""

import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

from tests.support.bits import bits
from tests.trainers.resuming import Noisy

WORDS = 16
QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
SMALL = {"per_device_train_batch_size": 2, "learning_rate": 0.01, "logging_steps": 2}


def sentence(index):
    ids = (torch.arange(6) * index + torch.randint(2, (6,))) % WORDS
    return {"input_ids": ids, "labels": ids}


def gpt(**options):
    sizes = {"n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(vocab_size=WORDS, **sizes, **ends, **options))


def arguments(kind=TrainingArguments, **options):
    return kind(**{"output_dir": "output"} | QUIET | SMALL | options)


def trainer_for(model=None, data=None, callbacks=None, **options):
    return transformers.Trainer(
        gpt() if model is None else model,
        arguments(**options),
        train_dataset=Noisy(10, sentence) if data is None else data,
        eval_dataset=Noisy(4, sentence),
        callbacks=callbacks,
    )


def summary(trainer, output):
    """What the script can see after `train`, but for the clock."""
    state, clocks = trainer.state, ("_runtime", "_per_second")
    history = [
        {k: v for k, v in row.items() if not k.endswith(clocks)} for row in state.log_history
    ]
    return {
        "weights": bits(trainer.model.state_dict()),
        "output": (output.global_step, output.training_loss),
        "state": (state.epoch, state.total_flos, state.best_metric, state.best_global_step),
        "history": history,
    }
