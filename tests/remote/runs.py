"""A small real run, and the commands that move it."""

import contextlib
import io
import json
import os
import signal
import time
from typing import NamedTuple

import steadyrun as sr
from steadyrun import cli
from steadyrun._format._contents import AFTER
from steadyrun._format._layout import checkpoint_folders, folder_for, has_manifest
from steadyrun._format._manifest import read_manifest
from steadyrun._format._verify import verify_checkpoint
from steadyrun.metrics._journal import Journal


def train(
    folder,
    *,
    stop_at=None,
    steps=16,
    lr=0.1,
    log=True,
    pause=0.0,
    hold=None,
    after=None,
    each=None,
    **options,
):
    """The final weights and metrics, or None if it stopped. With `hold`, it waits in that step.

    `each` is called with the run in every step.
    """
    import torch  # not at the top: faults.py forks hundreds of times, which is quicker without

    weights = None
    with (
        contextlib.suppress(sr.Stopped),
        sr.Run(folder, save_every=2, best="max:score" if log else None, **options) as run,
    ):
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 64))
        model[1].requires_grad_(False)  # frozen weights get a file of their own
        opt = torch.optim.SGD(model[0].parameters(), lr=0.1, momentum=0.9)
        run.track(model=model, opt=opt)
        for step in run.steps(steps=steps):
            loss = model(torch.randn(8, 4)).square().mean()
            (loss * (lr / 0.1)).backward()
            opt.step()
            opt.zero_grad()
            if log:
                run.log(loss=loss, **({"score": 1 / step} if step % 3 == 0 else {}))
            if each is not None:
                each(run)
            if step == stop_at:
                os.kill(os.getpid(), signal.SIGUSR1)
            time.sleep(600 if step == hold else pause)
        run.log(after or {})
        weights = [parameter.tolist() for parameter in model.parameters()]
    return weights and (weights, sr.read_metrics(folder))


class Done(NamedTuple):
    status: int
    out: str
    err: str


def steadyrun(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            cli.main([str(word) for word in words])
        except SystemExit as end:
            return Done(end.code, out.getvalue(), err.getvalue())


def moved(*words):
    """The report of a command that must succeed."""
    done = steadyrun(*words, "--json")
    assert done.status == 0, done.err
    return json.loads(done.out)


def record(folder):
    return json.loads((folder / "run.json").read_text())


def tree(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def sound_steps(folder):
    """The steps with a manifest. Each must be intact and able to resume, and run.json truthful."""
    steps = [step for step, path in checkpoint_folders(folder).items() if has_manifest(path)]
    for step in steps:
        manifest = read_manifest(folder_for(folder, step))
        verify_checkpoint(manifest)
        assert Journal(folder / "metrics.jsonl", manifest.meta.metrics, step).is_intact
    if (folder / "run.json").exists():
        assert record(folder)["checkpoint"] in steps
    return sorted(steps)


def tensor_files(folder, step):
    """The trained weights' file, and then the frozen weights'."""
    files = folder_for(folder, step).glob("*.safetensors")
    return sorted(files, key=lambda path: path.stat().st_size)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-3] ^= 1
    path.unlink()  # it may be a hard link
    path.write_bytes(data)


def save_after_the_loop(folder, step, value):
    """Gives a checkpoint a layer in which the model is one tensor, full of `value`."""
    import torch

    from steadyrun._tensors import History, take_snapshot
    from steadyrun.checkpoint import commit
    from steadyrun.dist import Team

    place = folder_for(folder, step)
    snapshot = take_snapshot({f"{AFTER}model": {"w": torch.full([4], value)}})
    commit(place, snapshot, read_manifest(place).meta, Team(), History(), onto=True)
