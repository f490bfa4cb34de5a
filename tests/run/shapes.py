"""A script of any shape: phases that are flat or nested, with a kill at any named place."""

import contextlib
import copy
import os
import signal
from typing import NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import steadyrun as sr
from tests.run.training import Crash, Noisy, NoisyStream, net, noise

LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(7), 3, shuffle=True),
    "own generator": lambda: DataLoader(
        Noisy(7), 3, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "stream": lambda: DataLoader(NoisyStream(7), 3),
    "long": lambda: DataLoader(Noisy(18), 2, shuffle=True),
}


class Phase(NamedTuple):
    nested: bool = True
    epochs: int = 2
    loader: str = "shuffled"
    rebuilds: bool = False  # a new loader in each epoch
    # How it ends early: "break" or "finish" in its second step, "inner break" in each second
    # step, or "outer break" after its first epoch.
    ending: str | None = None


class Fate:
    """Counts the places that a script passes, and strikes at one of them."""

    def __init__(self, at=None, signal_number=None):
        self.at, self.signal_number, self.passed = at, signal_number, []

    def __call__(self, place):
        self.passed.append(place)
        if self.at in (place, len(self.passed)):
            if self.signal_number is None:
                raise Crash
            os.kill(os.getpid(), self.signal_number)


def script(folder, phases, fate=None, **options):
    """Returns what the code after the last loop sees."""
    fate = fate or Fate()
    with sr.Run(folder, **{"save_every": 1, "best": "max:score", **options}) as run:
        model = net()
        wrapped = DistributedDataParallel(model) if sr.dist.get_world_size() > 1 else model
        loaders = {name: build() for name, build in LOADERS.items()}
        run.track(model=model)
        for number, phase in enumerate(phases):
            teacher = copy.deepcopy(model).eval()  # untracked: only a faithful rerun rebuilds it
            opt = torch.optim.AdamW(model.parameters(), lr=0.01 / (number + 1))
            schedule = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
            run.track(opt=opt, schedule=schedule)
            run.log(between=noise())
            fate(("before phase", number))
            step = _stepper(run, wrapped, teacher, opt, fate)
            (_nested if phase.nested else _flat)(run, phase, loaders, step, schedule, fate)
        fate("after")
        return run.step, noise(), model[0].weight.tolist(), run.epoch_means()


def _stepper(run, model, teacher, opt, fate):
    def step(index, x):
        loss = (model(x) - teacher(x).detach() - noise()).square().mean()
        loss.backward()
        fate(("backward", run.step))
        opt.step()
        opt.zero_grad()
        run.log(loss=loss, index=index, epoch=run.epoch, data=x[:, 0].sum())

    return step


def _flat(run, phase, loaders, step, schedule, fate):
    for index, x in run.enumerate(loaders[phase.loader], epochs=phase.epochs):
        step(index, x)
        if run.epoch_end:
            run.log(score=noise())
            schedule.step()
        if index == 1 and phase.ending == "finish":
            run.finish()
        elif index == 1 and phase.ending:
            run.log(score=noise())
            break


def _nested(run, phase, loaders, step, schedule, fate):
    for epoch in run.epochs(phase.epochs):
        scale = noise()
        run.log(scale=scale, began=run.step)
        if epoch:
            schedule.step()  # before the inner loop, so a resume does it twice
        fate(("before pass", run.step))
        loader = LOADERS[phase.loader]() if phase.rebuilds else loaders[phase.loader]
        for index, x in run.enumerate(loader):
            step(index, x * scale)
            if index == 1 and phase.ending == "finish":
                run.finish()
            elif index == 1 and phase.ending in ("break", "inner break"):
                break
        fate(("validation", run.step))
        run.log(score=noise(), mean=run.epoch_means()["loss"], number=epoch)
        schedule.step()
        if phase.ending in ("break", "outer break"):
            break


def cut_off(folder, phases, at, signal_number=None, **options):
    """Whether the script came to that place."""
    with contextlib.suppress(Crash, sr.Stopped):
        script(folder, phases, Fate(at, signal_number), **options)
        return False
    return True


def killed(folder, phases, at):
    script(folder, phases, Fate(at, signal.SIGKILL))
