"""What a mirror costs the loop, and how fast it moves a checkpoint. Needs SeaweedFS's `weed`."""

import itertools
import os
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

import s3fs
import torch

import steadyrun as sr
from benchmarks.harness import Result, against, clock, interleave, scratch, seconds
from tests.support.s3 import BUCKET, private_s3, variables_for

MEGABYTES = int(os.environ.get("BENCH_MIRROR_MB", 1000))
_names = itertools.count()


def loop(folder: Path, mirror: str | None) -> tuple[float, float]:
    """The median pause for a save of 25 MB, and the mean of the 100 steps between two."""
    pauses, steps, every = [], [], 100
    with sr.Run(folder, mirror=mirror) as run:
        model = torch.nn.Sequential(*(torch.nn.Linear(720, 720) for _ in range(4))).to(run.device)
        opt, x = torch.optim.Adam(model.parameters()), torch.randn(256, 720, device=run.device)
        run.track(model=model, opt=opt)
        ended = clock()
        for step in run.steps(steps=2 * every + 2):
            began = clock()
            (loss := model(x).square().mean()).backward()
            opt.step()
            opt.zero_grad()
            run.log(loss=loss)
            if step % every == 1:
                run.request_save()
            before, ended = ended, clock()
            if step > 2:  # the first save also allocates its buffer
                is_after_a_save = step % every == 2
                pauses += [began - before] * is_after_a_save
                steps.append(ended - (began if is_after_a_save else before))
    shutil.rmtree(folder)
    return statistics.median(pauses), statistics.mean(steps)


def in_the_loop(root: Path) -> Iterator[Result]:
    pauses: dict[str, list[float]] = {"with": [], "without": []}

    def trial(name: str) -> float:
        mirror = f"s3://{BUCKET}/loop-{next(_names)}" if name == "with" else None
        pause, step = loop(root / "loop", mirror)
        pauses[name].append(pause)
        return step

    steps = interleave({name: lambda name=name: trial(name) for name in pauses}, rounds=4)
    yield Result("Pause with a mirror", pauses["with"][1:], "without", pauses["without"][1:], 1.05)
    yield Result("Step with a mirror", steps["with"], "without", steps["without"], 1.05)


def connect() -> s3fs.S3FileSystem:
    """Anew for each transfer, as a `Run` does."""
    return s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)


def transfers(root: Path) -> Iterator[Result]:
    """Ours is a whole `Run`, opened and closed, which only catches up with the other side."""
    fs, source, target = connect(), root / "run", root / "copy"
    ours, theirs = f"s3://{BUCKET}/ours", f"s3://{BUCKET}/theirs"
    with sr.Run(source) as run:
        run.track(state=[torch.randn(2_500_000) for _ in range(MEGABYTES // 10)])
        for _ in run.steps(steps=1):
            pass

    def catch_up(folder: Path, mirror: str) -> None:
        with sr.Run(folder, mirror=mirror):
            pass

    def upload(place: str) -> float:
        if names := list(fs.find(f"{place}/checkpoints")):
            fs.rm(names)
        os.sync()
        if place == ours:
            return seconds(lambda: catch_up(source, ours))
        return seconds(lambda: connect().put(f"{source}/", theirs, recursive=True))

    def download(place: str) -> float:
        shutil.rmtree(target, ignore_errors=True)
        os.sync()
        if place == ours:
            return seconds(lambda: catch_up(target, ours))
        return seconds(lambda: connect().get(f"{theirs}/", str(target), recursive=True))

    for work, peer, move in (("Upload", "s3fs put", upload), ("Download", "s3fs get", download)):
        name = f"{work} of {MEGABYTES / 1000:g} GB, verified"
        trials = {name: lambda move=move: move(ours), peer: lambda move=move: move(theirs)}
        yield from against(interleave(trials, rounds=3), peer, {name: 1.1})


def measure() -> Iterator[Result]:
    with scratch() as root:
        (root / "server").mkdir()
        with private_s3(root / "server") as port:
            os.environ |= variables_for(port)
            yield from in_the_loop(root)
            yield from transfers(root)
