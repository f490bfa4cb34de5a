"""A Hugging Face Trainer script that resumes exactly. Kill it, and run it again.

It teaches a tiny GPT-2 the source of Python's argparse, so it downloads nothing.

    python examples/trainer_text.py steps=500
    steadyrun check -- python examples/trainer_text.py
"""

import argparse
import inspect
import sys

import torch
from torch.utils.data import Dataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import steadyrun as sr

CONTEXT = 32


class Windows(Dataset):
    """Each read shifts its window at random."""

    def __init__(self, text):
        self.bytes = torch.tensor(list(text.encode()))

    def __len__(self):
        return len(self.bytes) // CONTEXT - 1

    def __getitem__(self, index):
        start = index * CONTEXT + int(torch.randint(CONTEXT, ()))
        ids = self.bytes[start : start + CONTEXT]
        return {"input_ids": ids, "labels": ids}


cfg = sr.config.load({"lr": 3e-3, "steps": 200}, sys.argv[1:])
text = inspect.getsource(argparse)
with sr.Run("runs/trainer-text", cfg, best="min:eval_loss") as run:
    sizes = {"n_positions": CONTEXT, "n_embd": 32, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=256, bos_token_id=0, eos_token_id=0, **sizes))
    args = TrainingArguments(
        "runs/trainer-text-model",
        learning_rate=cfg.lr,
        max_steps=cfg.steps,
        logging_steps=10,
        eval_strategy="steps",
        eval_steps=50,
        save_strategy="no",  # the run has the checkpoints
        disable_tqdm=True,
    )
    train, held_out = Windows(text[2000:]), Windows(text[:2000])
    trainer = Trainer(model, args, train_dataset=train, eval_dataset=held_out)
    sr.transformers.train(run, trainer)
trainer.save_model()
