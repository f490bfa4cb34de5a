"""Fine-tune distilgpt2 on a text file. Kill it whenever you like, and run it again.

python examples/finetune_gpt2.py text=my_book.txt train_blocks=2
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import steadyrun as sr

DEFAULTS = {
    "model": "distilbert/distilgpt2",
    "text": None,  # a UTF-8 file; by default, the language reference that Python ships for help()
    "train_blocks": None,  # train only this many of the last blocks, and freeze all else
    "context": 64,
    "batch_size": 2,
    "accumulate": 2,
    "steps": 200,
    "warmup": 20,
    "lr": 1e-4,
    "seed": 0,
}


def build_loader(cfg):
    text = "\n".join(topics.values())
    if cfg.text is not None:
        text = Path(cfg.text).read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(cfg.model)(text, verbose=False).input_ids
    if len(tokens) < cfg.context:
        sys.exit(f"{cfg.text} has {len(tokens)} tokens, fewer than context={cfg.context}.")
    windows = torch.tensor(tokens).unfold(0, cfg.context, cfg.context)
    return DataLoader(windows, cfg.batch_size, shuffle=True)


def build_model(cfg, device):
    model = AutoModelForCausalLM.from_pretrained(cfg.model).to(device).train()
    if cfg.train_blocks is not None:
        model.requires_grad_(False)
        model.transformer.h[-cfg.train_blocks :].requires_grad_(True)
    if sr.dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    return model, torch.optim.AdamW(sr.optim.build_param_groups(model, 0.01), lr=cfg.lr)


def train_step(cfg, model, opt, batches, step):
    """One update from `batches`. The rate is a function of the step, so it needs no tracking."""
    sr.optim.set_lr(opt, sr.optim.cosine_lr(cfg.lr, 0, step, cfg.steps, warmup_steps=cfg.warmup))
    total = 0
    for tokens, scale in sr.accumulate(batches, model, weights=[len(b) for b in batches]):
        loss = model(tokens, labels=tokens).loss * scale
        loss.backward()
        total += loss.detach()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    opt.zero_grad()
    return total


def main():
    cfg = sr.config.load(DEFAULTS, sys.argv[1:])
    with sr.Run("runs/gpt2", cfg, seed=cfg.seed, save_every="1m") as run:
        model, opt = build_model(cfg, run.device)
        run.track(model=model, opt=opt)  # frozen layers are written twice, and linked after that

        for batches in run.steps(build_loader(cfg), steps=cfg.steps, accumulate=cfg.accumulate):
            loss = train_step(cfg, model, opt, [b.to(run.device) for b in batches], run.step)
            run.log(loss=loss, lr=sr.optim.get_lr(opt))


if __name__ == "__main__":
    main()
