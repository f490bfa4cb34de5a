"""The training script that the launchers run. It works in the current folder.

Its one argument says what happens on the first attempt: "slow" gives a test time to act on it,
"kill" and "raise" end rank 1 at step 25, "stuck" never ends the saves after step 10, and "plain"
does nothing.
"""

import hashlib
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

import steadyrun as sr
from steadyrun._format._manifest import write_manifest
from steadyrun.checkpoint import _writer

STEPS = 200


def train(mishap):
    with sr.Run("run", save_every=10) as run:
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1)
        model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
        opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
        run.track(model=model, opt=opt)
        loader = torch.utils.data.DataLoader(torch.randn(112, 4), batch_size=8, shuffle=True)

        for count, x in enumerate(run.steps(loader, steps=STEPS)):
            if count == 0 and sr.dist.is_main_process():
                with open("first_steps", "a") as file:
                    print(run.step, file=file)
            if not run.resumed:
                suffer(mishap, run.step)
            loss = (model(x) - x[:, :1]).square().mean()
            loss.backward()
            opt.step()
            opt.zero_grad()
            run.log(loss=loss)

        state = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
        Path(f"bits{sr.dist.get_rank()}").write_text(hashlib.sha256(state).hexdigest())


def suffer(mishap, step):
    if mishap == "stuck" and step == 1:
        _writer.write_manifest = write_until_step_10
    elif mishap == "slow":
        with open("slow_steps", "a") as file:
            print(step, file=file)
        time.sleep(0.4)
    elif step == 25 and sr.dist.get_rank() == 1:
        if mishap == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if mishap == "raise":
            raise RuntimeError("rank 1 has a bad batch")


def write_until_step_10(manifest, write=write_manifest):
    if manifest.meta.step > 10:
        Path("stuck").touch()
        time.sleep(600)
    write(manifest)


def is_training(folder):
    return (folder / "slow_steps").exists() and "3\n" in (folder / "slow_steps").read_text()


def last_slow_step(folder):
    return max(map(int, (folder / "slow_steps").read_text().split()))


def saved_step(folder):
    manifests = folder.glob("run/checkpoints/step-*/manifest.json")
    return max(int(path.parent.name.removeprefix("step-")) for path in manifests)


def first_steps(folder):
    """The step at which each attempt began."""
    return [int(line) for line in (folder / "first_steps").read_text().split()]


def outcome(folder):
    """Each rank's final weights and buffers, and every step's loss."""
    losses = [(row["step"], row["loss"]) for row in sr.read_metrics(folder / "run")]
    return [(folder / f"bits{rank}").read_text() for rank in (0, 1)], losses


if __name__ == "__main__":
    train(sys.argv[1])
