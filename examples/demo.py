"""Train digits.py twice, once with SIGKILLs, and compare the bits. `make demo` runs this."""

import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch

import steadyrun as sr

SCRIPT = [sys.executable, str(Path(__file__).with_name("digits.py"))]
ROOT = Path("runs/demo")


def say(text):
    print(f"\n{sr.console.color(text, 'bold')}", flush=True)


def start(folder):
    return subprocess.Popen(SCRIPT, env=os.environ | {"STEADYRUN_DIR": str(folder)})


def train(folder):
    if start(folder).wait():
        sys.exit("The training script failed.")


def kill_after(folder, step):
    with start(folder) as process:
        while last_step(folder) < step and process.poll() is None:
            time.sleep(0.02)
        time.sleep(random.uniform(0, 0.2))  # so that it can land anywhere, even inside a save
        process.kill()
    if process.returncode >= 0:
        sys.exit("The training script ended before it could be killed.")
    if sys.stderr.isatty():
        print("\x1b[?25h", file=sys.stderr)  # a killed progress bar leaves the cursor hidden
    print(sr.console.color(f"SIGKILL, some time after step {last_step(folder)}", "red"), flush=True)


def check(*words):
    if status := subprocess.call([sys.executable, "-m", "steadyrun", "check", *words]):
        sys.exit(status)


def last_step(folder):
    rows = sr.read_metrics(folder) if (folder / "metrics.jsonl").exists() else []
    return rows[-1]["step"] if rows else 0


def same_bits(a, b):
    if isinstance(a, torch.Tensor):
        return a.shape == b.shape and a.numpy().tobytes() == b.numpy().tobytes()
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same_bits(a[key], b[key]) for key in a)
    return repr(a) == repr(b)


def main():
    straight, killed = ROOT / "left-alone", ROOT / "killed"
    for folder in (straight, killed):
        shutil.rmtree(folder, ignore_errors=True)

    say("1. One run is left alone.")
    train(straight)

    say("2. Another is killed three times. Each time, the same command is run again.")
    for share in (0.1, 0.3, 0.5):
        kill_after(killed, share * last_step(straight))
    train(killed)

    say("3. Their bits are compared.")
    one, other = (sr.checkpoint.load(sr.checkpoint.find(run)) for run in (straight, killed))
    verdicts = {name: same_bits(one[name], other[name]) for name in ("model", "opt", "schedule")}
    verdicts["metrics"] = same_bits(sr.read_metrics(straight), sr.read_metrics(killed))
    for name, same in verdicts.items():
        verdict = ("identical", "green") if same else ("DIFFERENT", "red")
        print(f"{name:10}{sr.console.color(*verdict)}")
    print(f"Validation accuracy: {sr.read_metrics(killed)[-1]['val_acc']:.1%}")
    if not all(verdicts.values()):
        sys.exit("The killed run differs from the one that was left alone.")

    say("4. One command tests the same on your own script: steadyrun check -- python train.py")
    check("--", *SCRIPT)

    say("5. With microbatches=, the process count does not matter either: check --ranks 1,3")
    check("--ranks", "1,3", "--", sys.executable, str(Path(__file__).with_name("any_count.py")))


if __name__ == "__main__":
    main()
