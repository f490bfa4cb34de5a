"""The script that the tests sweep. It works in the current folder, and imports torch only to train.

A test steers a point through files: `plan-SEED` says what it does, and `go` opens the gate.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import steadyrun as sr

DEFAULTS = {"seed": 0, "train": False, "optim": {"lr": 0.1}, "text": "a", "anything": None}
STEPS = 30


def wait_at_gate(cfg):
    Path(f"waiting-{cfg.seed}").write_text(str(os.getpid()))
    deadline = time.monotonic() + 120
    while not Path("go").exists() and time.monotonic() < deadline:
        yield
        time.sleep(0.02)


def save_slowly(cfg):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(0.3)
    Path(f"saved-{cfg.seed}").touch()
    sys.exit(75)


def pretend(cfg, plan):
    if plan in ("wait", "stubborn"):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda *_: plan == "stubborn" or save_slowly(cfg))
        list(wait_at_gate(cfg))
    elif plan == "raise":
        raise RuntimeError("a [bold]bad[/bold] batch")
    elif plan == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif plan.isdecimal():
        print("last words")
        sys.exit(int(plan))


def train(cfg, plan):
    import torch

    with sr.Run("ignored", cfg, seed=cfg.seed, save_every=5) as run:
        weight = torch.zeros(3)
        run.track(weight=sr.per_rank(weight))
        for step in run.steps(steps=STEPS):
            weight += cfg.optim.lr * torch.randn(3)
            run.log(total=weight.sum())
            if step == 12 and plan == "wait":
                # Until a signal comes, which the run acts on once this step is over.
                for _ in wait_at_gate(cfg):
                    if signal.getsignal(signal.SIGTERM).__self__.received:
                        time.sleep(0.3)
                        break
            elif step == 12 and plan != "raise later":
                pretend(cfg, plan)
    if plan == "raise later":
        raise OSError("cannot export")


if __name__ == "__main__":
    cfg = sr.config.load(DEFAULTS, sys.argv[1:])
    seen = {"config": cfg, "dir": os.environ["STEADYRUN_DIR"], "began": time.time()}
    seen |= {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")}
    seen["cpus"] = sorted(os.sched_getaffinity(0))
    with open("starts", "a") as file:
        file.write(json.dumps(seen) + "\n")
    path = Path(f"plan-{cfg.seed}")
    (train if cfg.train else pretend)(cfg, path.read_text() if path.exists() else "")
