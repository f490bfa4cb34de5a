"""Promise 1 for what loaders hold: shared generators, samplers' lists, and inner loaders."""

import itertools

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import steadyrun as sr
from tests.run.training import stumble
from tests.support.bits import outcome


def job(folder, build, *, hook=lambda run: None, loop=None, **options):
    """`build()` gives the loader, what to track, and perhaps a function for the loop's body."""
    with sr.Run(folder, save_every=1, **options) as run:
        loader, tracked, *body = build()
        seen = []
        run.track(seen=seen, **tracked)
        for batch in run.steps(loader, **(loop or {"epochs": 3})):
            parts = batch if isinstance(batch, tuple) else [batch]
            seen.append([[part.tolist() for part in parts], [act() for act in body]])
            run.log(count=len(seen))
            hook(run)
    return seen


def assert_exact(folder, build, **options):
    expected = job(folder / "a", build, **options)
    assert stumble(job, folder / "b", build, **options) == expected
    assert outcome(folder / "b") == outcome(folder / "a")


def shuffled(generator, length=6):
    return DataLoader(range(length), 2, shuffle=True, generator=generator)


class Drawing(data.Sampler):
    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 6

    def __iter__(self):
        return iter(torch.randperm(6, generator=self.generator).tolist())


class DrawingStream(data.IterableDataset):
    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        return (torch.randint(99, (), generator=self.generator) for _ in range(8))


class DrawingForever(data.Sampler):
    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        for _ in itertools.count():
            yield from torch.randperm(500, generator=self.generator).tolist()


class Subclass(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


DRAWERS = {
    "shuffled": shuffled,
    "sampler": lambda g: DataLoader(range(6), 2, sampler=Drawing(g)),
    "stream": lambda g: DataLoader(DrawingStream(g), 2),
    "subclass": lambda g: Subclass(range(6), 2, shuffle=True, generator=g),
}


@pytest.mark.parametrize("kinds", list(itertools.product(DRAWERS, repeat=2)), ids="+".join)
def test_zipped_loaders_may_share_a_generator(tmp_path, kinds):
    def build():
        generator = torch.Generator().manual_seed(0)
        return tuple(DRAWERS[kind](generator) for kind in kinds), {}

    assert_exact(tmp_path, build)


@pytest.mark.parametrize("direction", [1, -1])
def test_an_endless_sampler_may_share_a_generator(tmp_path, direction):
    def build():
        generator = torch.Generator().manual_seed(0)
        endless = DataLoader(range(500), 3000, sampler=DrawingForever(generator))
        return (endless, shuffled(generator, 10))[::direction], {}

    assert_exact(tmp_path, build, loop={"steps": 5})


@pytest.mark.parametrize("kind", ["shuffled", "subclass"])
def test_the_body_may_draw_from_the_shared_generator(tmp_path, kind):
    def build():
        g = torch.Generator().manual_seed(0)
        loaders = shuffled(g), DRAWERS[kind](g)
        return loaders, {"g": g}, lambda: torch.rand((), generator=g).item()

    assert_exact(tmp_path, build)
