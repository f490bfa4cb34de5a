"""`python -m tests.release.stored_run` makes the run in `format-1/` that every version must resume.

Users have such folders, so it is never made again: a new format gets a new folder beside it.
All its numbers are small multiples of powers of two, which every CPU adds and multiplies exactly.
"""

import contextlib
import json
import os
import random
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import torch

import steadyrun as sr
from steadyrun._folder._record import FORMAT

HOME = Path(__file__).with_name("format-1")
SCORES = [1, 5, 2, 3, 4, 4, 5, 1, 2, 3, 4, 0]  # step 7 ties with step 2, so the best must be known
STOP = 6  # in the middle of the second epoch


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([index, random.randrange(8)], dtype=torch.float32)


def train(folder, stop_at=None):
    config = {"epochs": 3, "optim": {"lr": 0.5, "momentum": 0.5}}
    with sr.Run(folder, config, seed=7, save_every="1h", best="max:score") as run:
        model = torch.nn.Linear(2, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        opt = torch.optim.SGD(model.parameters(), **config["optim"])
        schedule = torch.optim.lr_scheduler.StepLR(opt, 4, 0.5)
        seen = []
        run.track(model=model, opt=opt, schedule=schedule, seen=seen)

        loader = torch.utils.data.DataLoader(Samples(), 2, shuffle=True)
        for x in run.steps(loader, epochs=config["epochs"]):
            model(x).sum().backward()
            opt.step()
            opt.zero_grad()
            schedule.step()
            seen += x[:, 0].int().tolist()
            run.log(score=SCORES[run.step - 1], lr=sr.optim.get_lr(opt))
            run.log(torch=torch.randint(1000, ()), numpy=np.random.randint(1000))
            run.log(python=random.randrange(1000), weight=model.weight.sum())
            if run.step == stop_at:
                signal.raise_signal(signal.SIGTERM)
    return {"seen": seen, "weight": model.weight.tolist(), "metrics": sr.read_metrics(folder)}


def make():
    home = HOME.with_name(f"format-{FORMAT}")
    home.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # so that the log holds only relative paths
        (home / "uninterrupted.json").write_text(json.dumps(train("uninterrupted")) + "\n")
        with contextlib.suppress(sr.Stopped):
            train("run", stop_at=STOP)
        shutil.copytree("run", home / "run", ignore=shutil.ignore_patterns(".lock"))
        os.chdir(home)
    record = json.loads((home / "run/run.json").read_text())
    record["attempts"][0] |= {"host": "node1", "command": ["python", "train.py"], "git": None}
    sr.paths.write_json(record, home / "run/run.json")


if __name__ == "__main__":
    make()
