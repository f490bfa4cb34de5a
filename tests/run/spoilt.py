"""A script in which some steps' batches ruin the weights, and three ways to meet them."""

import math
import random

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Sampler

import steadyrun as sr
from tests.run import shapes
from tests.run.training import Noisy, net, noise


class Reshuffling(Sampler):
    """Each epoch's order comes of the last one's."""

    def __init__(self):
        self.order, self.random = list(range(7)), random.Random(0)

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        self.random.shuffle(self.order)
        return iter(self.order)


LOADERS = shapes.LOADERS | {
    "own sampler": lambda: DataLoader(Noisy(7), 3, sampler=Reshuffling()),
    "workers": lambda: DataLoader(Noisy(7), 3, True, num_workers=1, persistent_workers=True),
}


def script(folder, bad=(), way="heal", *, nested=False, loader="shuffled", fate=None, **options):
    """Four epochs. It passes over the `bad` steps, rolls back to "heal", or is "unaware"."""
    fate, back = fate or shapes.Fate(), options.pop("back", 1)
    with sr.Run(folder, **{"save_every": 2, "keep": 4, **options}) as run:
        model, seen = net(), {"samples": 0, "losses": []}
        wrapped = DistributedDataParallel(model) if sr.dist.get_world_size() > 1 else model
        opt = torch.optim.AdamW(model.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.StepLR(opt, 1, 0.8)
        run.track(model=model, opt=opt, schedule=schedule, seen=seen)
        data = LOADERS[loader]()

        def train(steps, scale):
            for index, x in steps:
                if run.step in bad and way == "pass over":
                    continue
                if run.step in bad and sr.dist.get_rank() == sr.dist.get_world_size() - 1:
                    x = x * math.nan
                loss = (wrapped(x) * scale - noise()).square().mean()
                loss.backward()
                opt.step()
                opt.zero_grad()
                seen["samples"] += len(x)
                seen["losses"].append(run.step)
                run.log(loss=loss, index=index, data=x[:, 0].sum())
                if way == "heal" and not loss.isfinite():
                    run.rollback(steps=back)
                fate(("step", run.step))

        if not nested:
            return train(run.enumerate(data, epochs=4), 1.0)
        for epoch in run.epochs(4):
            schedule.step() if epoch else None
            train(run.enumerate(data), noise())
            fate(("validation", run.step))
            seen["samples"] *= 2
            run.log(score=noise(), mean=run.epoch_means().get("loss", 0.0), number=epoch)
