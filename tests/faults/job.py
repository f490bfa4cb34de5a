"""The job that every fault is tried on. It is tiny, since it runs thousands of times."""

import torch

import steadyrun as sr
from tests.run.training import noise, shuffled


def train(folder, steps, loader=shuffled, *, hook=None, score=None, **options):
    """SGD with momentum, by hand. Returns the step that it went on from."""
    with sr.Run(folder, {"lr": 0.01}, **{"save_every": 1, **options}) as run:
        model = torch.nn.Linear(3, 1)
        model.bias.requires_grad_(False)  # it gets a file of its own, which later saves link to
        velocity = torch.zeros(1, 3)
        run.track(model=model, velocity=velocity)
        batches = run.steps(loader(), steps=steps)
        first = run.step
        for x in batches:
            loss = (model(x) - noise()).abs().mean()  # a square would diverge, and NaNs all agree
            [gradient] = torch.autograd.grad(loss, model.weight)
            if sr.dist.get_world_size() > 1:
                torch.distributed.all_reduce(gradient)
            model.weight.data -= 0.001 * velocity.mul_(0.9).add_(gradient)
            run.log(loss=loss, age=run.step)
            if hook:
                hook(run)
        if score is not None:
            run.log(score=score)
    return first
