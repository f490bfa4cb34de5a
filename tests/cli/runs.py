"""Small real runs for the command to read."""

import contextlib
import json
import math
import os
import signal

import torch

import steadyrun as sr

MARKUP = [
    "<img src=x onerror=document.title=1>[red]$x^$",
    "</script><!--<b>bold</b>[/]",
    "=1+1",
    "_\x1b[31m:smile: ünï",
]


class Planted(Exception):
    pass


def train(
    folder,
    config=None,
    *,
    acc=(0.5, 0.75),
    extra=None,
    fail_at=None,
    error="planted",
    kill_at=None,
    nan_from=None,
    **options,
):
    """Ten steps. The loss is 1 / step, and `acc` is logged at steps 4 and 8."""
    options = {"save_every": 5, "best": "max:acc", **options}
    with contextlib.suppress(Planted), sr.Run(folder, config, **options) as run:
        run.track(model=torch.nn.Linear(4, 2))
        for step in run.steps(steps=10):
            if step == fail_at:
                raise Planted(error)
            if step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            run.log(loss=math.nan if nan_from and step >= nan_from else 1 / step)
            if step in (4, 8):
                run.log({"acc": acc[step == 8], **({extra: 1} if extra else {})})
    return folder


def edit_record(folder, attempt=(), **fields):
    record = json.loads((folder / "run.json").read_text()) | fields
    for last in record["attempts"][-1:] if attempt else ():
        last.update(attempt)
    (folder / "run.json").write_text(json.dumps(record))


def damage(folder, numbers):
    """Spoils these lines of the run's metrics."""
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    kept = ("spoilt" if number in numbers else line for number, line in enumerate(lines))
    (folder / "metrics.jsonl").write_text("".join(f"{line}\n" for line in kept))


def snapshot(root):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in root.rglob("*")
    }
