"""A script that resumes exactly, unless its arguments plant faults in it."""

import copy
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch

import steadyrun as sr


class Noisy(torch.utils.data.Dataset):
    def __init__(self, counts):
        self.values = torch.randn(24, 4)
        self.counts, self.reads = counts, 0

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        self.reads += self.counts
        return self.values[index] + 0.1 * torch.randn(4) + 0.001 * self.reads


class Forgetful:
    def __init__(self):
        self.total = 0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        pass


def leave_pid(_=None):
    Path(f"pid-{os.getpid()}").touch()


def main(*words):
    """Words such as `-sched` leave an object untracked. The others switch on what they name."""
    on = set(words).__contains__
    leave_pid()
    if on("no-run"):
        return
    folder = f"runs/{os.getpid()}" if on("new-folder") else "runs/real"
    options = {"fork_from": "runs/parent"} if on("fork") else {}
    if on("options"):
        options = {"time_limit": 0, "best": "min:loss", "save_every": 3, "keep": 1}
        options["log_to"] = lambda row: Path("sink-was-fed").touch()
    early = torch.randn(4) if on("early-data") else torch.zeros(4)

    with sr.Run("runs/parent" if on("parent") else folder, **options) as run:
        model = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
        )
        net = torch.nn.parallel.DistributedDataParallel(model) if on("ddp") else model
        opt = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        sched = torch.optim.lr_scheduler.StepLR(opt, 1000 if on("late") else 4, gamma=0.5)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2000)
        ema = sr.optim.EMA(model, decay=0.9)
        target = copy.deepcopy(model)
        rng = np.random.default_rng(None if on("unseeded") else sr.dist.get_rank())
        odd = Forgetful()
        objects = {"model": model, "opt": opt, "sched": sched, "scaler": scaler, "ema": ema}
        objects |= {"target": target, "rng": sr.per_rank(rng)}
        run.track(**{name: obj for name, obj in objects.items() if not on(f"-{name}")}, odd=odd)
        data = Noisy(counts=on("counting-data"))
        workers = 2 if on("workers") else 0
        loader = torch.utils.data.DataLoader(
            data, 4, shuffle=True, num_workers=workers, worker_init_fn=leave_pid
        )

        seen = 0
        for x in run.steps(loader, epochs=2 if on("short") or on("parent") else 10**6):
            started = time.perf_counter()
            seen += 1  # noqa: SIM113
            counts = on("counter") or on(f"counter-on-rank-{sr.dist.get_rank()}")
            warmth = min(seen if counts else run.step, 50) / 50
            odd.total += on("forgetful")
            loss = warmth * (net(x + early) - rng.normal()).square().mean()
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
            opt.zero_grad()
            ema.update()
            run.log(loss=loss)
            if not on("idle-sched"):
                sched.step()
            if on("target"):
                with torch.no_grad():
                    target[0].weight.lerp_(model[0].weight, 0.1)
            if on("ema-metric"):
                with ema.applied():
                    run.log(ema_norm=model[0].weight.norm())
            if on("clock"):
                run.log(step_time=time.perf_counter() - started)
            if on("jitter"):
                run.log(jitter=time.perf_counter() - started)
            if on("epoch-total"):
                if run.epoch_start:
                    total = 0.0
                total += loss.item()
            if run.every(10**6, last=True):
                Path("last-step-ran").touch()
            if on("patience") and seen == 9:
                run.finish()
            if on("slow"):
                time.sleep(0.2)
            if run.step == 8:
                if on("break"):
                    break
                if on("crash"):
                    raise RuntimeError("[red]planted[/red]")
                if on("oom"):
                    os.kill(os.getpid(), signal.SIGKILL)
                if on("hang"):
                    Path("hanging").touch()
                    time.sleep(1000)
        Path("uploaded").touch()


if __name__ == "__main__":
    main(*sys.argv[1:])
