"""Lightning and the Hugging Face Trainer, with and without steadyrun: a step, a save, a resume.

`python -m benchmarks.bench_trainers` prints how far each resume ends from an uninterrupted run.
"""

import logging
import statistics
import time
import warnings
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import mkdtemp

import lightning as L
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, Dataset

import steadyrun as sr
from benchmarks.harness import Result, against, interleave, scratch

BATCH, STEPS_PER_EPOCH, NEVER = 32, 50, 10**6


class Killed(Exception):
    pass


class Augmented(Dataset):
    def __init__(self) -> None:
        self.x = torch.randn(BATCH * STEPS_PER_EPOCH, 64)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> dict:
        return {"x": self.x[index] + torch.randn(64) / 10, "labels": index % 10}


class Net(nn.Module):
    """It times the steps from inside, so that no trainer pays for its start-up."""

    def __init__(self, width: int, dies_after: int) -> None:
        super().__init__()
        hidden = [layer for _ in range(2) for layer in (nn.Linear(width, width), nn.ReLU())]
        self.layers = nn.Sequential(nn.Linear(64, width), *hidden, nn.Linear(width, 10))
        times = []

        def tick() -> list[float]:  # a function, so that no checkpoint holds the times
            if len(times) == dies_after:
                raise Killed
            times.append(time.perf_counter())
            return times

        self.tick = tick

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict:
        self.tick()
        return {"loss": nn.functional.cross_entropy(self.layers(x), labels)}


class Module(L.LightningModule):
    def __init__(self, net: Net) -> None:
        super().__init__()
        self.net = net

    def training_step(self, batch: dict) -> torch.Tensor:
        self.log("loss", loss := self.net(**batch)["loss"])
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def lightning(run: sr.Run | None, net: Net, folder: Path, steps: int, save_every: int) -> None:
    saver = L.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=save_every)
    saves = run is None and save_every != NEVER
    trainer = L.Trainer(
        max_steps=steps,
        devices=1,
        callbacks=[saver] if saves else [],
        enable_checkpointing=saves,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    job = Module(net), DataLoader(Augmented(), BATCH, shuffle=True)
    if run is None:
        trainer.fit(*job, ckpt_path=next(folder.glob("*.ckpt"), None))
    else:
        sr.lightning.fit(run, trainer, *job)


def hugging_face(run: sr.Run | None, net: Net, folder: Path, steps: int, save_every: int) -> None:
    args = transformers.TrainingArguments(
        str(folder),
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        learning_rate=1e-3,
        save_strategy="steps" if run is None and save_every != NEVER else "no",
        save_steps=save_every,
        save_total_limit=2,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(net, args, train_dataset=Augmented())
    trainer.remove_callback(transformers.PrinterCallback)
    if run is None:
        trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    else:
        sr.transformers.train(run, trainer)


TRAINERS = {"Lightning": lightning, "Trainer": hugging_face}


def start(
    train, ours: bool, folder: Path, steps, save_every=NEVER, width=128, dies_after=-1
) -> Net:
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    transformers.set_seed(0)
    opened = sr.Run(folder / "run", save_every=save_every) if ours else nullcontext()
    with suppress(Killed), opened as run:
        train(run, net := Net(width, dies_after), folder, steps, save_every)
    return net


def step(train, ours: bool, root: Path) -> float:
    times = start(train, ours, Path(mkdtemp(dir=root)), 300).tick()[50:-1]
    return (times[-1] - times[0]) / (len(times) - 1)


def pause(train, ours: bool, root: Path) -> float:
    """How much longer a step takes if it saves 100 MB."""
    times = start(train, ours, Path(mkdtemp(dir=root)), 41, 20, width=2048).tick()[:-1]
    steps = [after - before for before, after in pairwise(times)]
    return steps[39] - statistics.median(steps)


def measure() -> Iterator[Result]:
    for name, train in TRAINERS.items():
        for what, trial, target, rounds in (("step", step, 1.05, 10), ("pause", pause, 0.5, 3)):
            with scratch() as root:
                ours, stock = f"{name}'s {what} in a Run", f"{name} alone"
                trials = {key: partial(trial, train, key == ours, root) for key in (ours, stock)}
                yield from against(interleave(trials, rounds), stock, {ours: target})


def drift(train, ours: bool) -> float:
    """The largest difference of a weight after 150 steps, if the run is killed in step 76."""
    with scratch() as one, scratch() as other:
        whole = start(train, ours, one, 150, 20)
        start(train, ours, other, 150, 20, dies_after=75)
        resumed = start(train, ours, other, 150, 20)
    pairs = zip(whole.parameters(), resumed.parameters(), strict=True)
    return max((a - b).abs().max().item() for a, b in pairs)


if __name__ == "__main__":
    sr.console.set_level("warning")
    print("| Trainer | Its own resume | steadyrun |\n|---|---|---|")
    for name, train in TRAINERS.items():
        print(f"| {name} | {drift(train, False):.2g} | {drift(train, True):.2g} |", flush=True)
