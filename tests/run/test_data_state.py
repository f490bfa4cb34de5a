"""Promise 1 for what loaders hold: shared generators, samplers' lists, and inner loaders."""

import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import steadyrun as sr
from tests.run.test_data import Resumable
from tests.run.training import Noisy, stumble
from tests.support.bits import outcome
from tests.support.processes import run_ranks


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


class Wrapped:
    def __init__(self, dl):
        self.dl = dl

    def __iter__(self):
        yield from self.dl

    @property
    def dataset_name(self):
        raise AssertionError("a property was run")


DRAWERS = {
    "shuffled": shuffled,
    "sampler": lambda g: DataLoader(range(6), 2, sampler=Drawing(g)),
    "stream": lambda g: DataLoader(DrawingStream(g), 2),
    "subclass": lambda g: Subclass(range(6), 2, shuffle=True, generator=g),
}


@pytest.mark.parametrize("kinds", list(itertools.product(DRAWERS, repeat=2))[4:], ids="+".join)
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


class Chained:
    def __init__(self, held):
        self.held = held

    def __iter__(self):
        return itertools.chain(*(self.held.values() if type(self.held) is dict else self.held))


class Reversing(data.Sampler):
    def __init__(self, base):
        self.base = base

    def __iter__(self):
        return reversed(list(self.base))


class Relaying(data.IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return iter(self.source)


class Handmade:
    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        return iter(torch.randperm(6, generator=self.generator).split(2))


class Borrowing:
    __slots__ = ("module",)

    def __init__(self, module):
        self.module = module

    def __iter__(self):
        return iter(self.module.train)


HOLDERS = {
    "no DataLoader": lambda g: Wrapped(Handmade(g)),
    "wrapper": lambda g: Wrapped(shuffled(g)),
    "two wrappers": lambda g: Wrapped(Wrapped(shuffled(g))),
    "list": lambda g: Chained([shuffled(None, 2), shuffled(g)]),
    "dict": lambda g: Chained({"a": Wrapped(shuffled(g))}),
    "late in a list": lambda g: Chained([[]] * 9 + [shuffled(g)]),
    "helper": lambda g: Borrowing(types.SimpleNamespace(train=shuffled(g))),
    "sampler": lambda g: DataLoader(range(6), 2, sampler=Reversing(Drawing(g))),
    "stream": lambda g: DataLoader(Relaying(DrawingStream(g)), 2),
}


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_a_generator_is_found_under_any_name(tmp_path, holder):
    assert_exact(tmp_path, lambda: (holder(torch.Generator().manual_seed(0)), {}))


def distributed():
    return DataLoader(range(20), 20, sampler=data.DistributedSampler(range(20), 1, 0))


def test_set_epoch_reaches_a_wrapped_loader(tmp_path):
    orders = job(tmp_path, lambda: (Wrapped(distributed()), {}))
    assert len(set(map(repr, orders))) == 3


def test_a_wrapper_that_sets_the_epoch_has_the_last_word(tmp_path):
    class Slow(Wrapped):
        def set_epoch(self, epoch):
            self.dl.sampler.set_epoch(epoch // 2)

    first, second, third = job(tmp_path, lambda: (Slow(distributed()), {}))
    assert first == second != third


def test_a_tracked_stream_is_found_in_a_wrapper(tmp_path):
    def build(workers=0):
        stream = Resumable()
        return Wrapped(DataLoader(stream, 2, num_workers=workers)), {"stream": stream}

    assert_exact(tmp_path, build)
    with pytest.raises(ValueError, match="its state lives in the workers"):
        job(tmp_path / "c", lambda: build(workers=1))


class Changing(data.Sampler):
    """Each pass replaces `ids` by `change(ids)`, which may be the same object."""

    def __init__(self, ids, change):
        self.ids, self.change = ids, change

    def __len__(self):
        return 6

    def __iter__(self):
        self.ids = self.change(self.ids)
        return iter(flat(self.ids)[:6])


def flat(ids):
    if isinstance(ids, (dict, list)):
        return [i for part in (ids.values() if type(ids) is dict else ids) for i in flat(part)]
    return np.asarray(ids).flatten().tolist()


def shuffle(ids):
    np.random.shuffle(ids.numpy() if torch.is_tensor(ids) else ids)
    return ids


def shuffle_groups(groups):
    for group in groups.values() if isinstance(groups, dict) else shuffle(groups):
        shuffle(group)
    return groups


def use_up(pool):
    del pool[: len(pool) - 7 : 2]
    pool.pop(random.randrange(len(pool)))
    return pool


ORDERS = {
    "list": (lambda: list(range(6)), shuffle),
    "NumPy's integers": (lambda: list(np.arange(6)), shuffle),
    "array": (lambda: np.arange(6), shuffle),
    "tensor": (lambda: torch.arange(6), shuffle),
    "buckets": (lambda: [[0, 1, 2], [3], [4, 5]], shuffle_groups),
    "classes": (lambda: {0: np.arange(3), 1: torch.arange(3, 6)}, shuffle_groups),
    "pool": (lambda: list(range(15)), use_up),
}


@pytest.mark.parametrize(
    ("wrap", "is_tracked"),
    [(lambda loader: loader, True), (Wrapped, False)],
    ids=["plain", "wrapped"],
)
@pytest.mark.parametrize(("make", "change"), ORDERS.values(), ids=ORDERS)
def test_a_sampler_may_change_its_values_in_place(tmp_path, make, change, is_tracked, wrap):
    def build():
        split = {"train": make()}
        loader = DataLoader(range(15), 3, sampler=Changing(split["train"], change))
        return wrap(loader), {"split": split} if is_tracked else {}, lambda: flat(split)

    assert_exact(tmp_path, build)


def test_a_sampler_may_replace_a_tracked_list(tmp_path):
    def build():
        start = list(range(6))
        sampler = Changing(start, lambda ids: random.sample(ids, 6))
        ids = sr.state(lambda: sampler.ids, lambda value: setattr(sampler, "ids", value))
        return DataLoader(range(6), 3, sampler=sampler), {"ids": ids}, start.copy

    assert_exact(tmp_path, build)


def test_the_body_may_change_the_list_too(tmp_path):
    def build():
        ids = list(range(6))
        loader = DataLoader(range(9), 2, sampler=Changing(ids, shuffle))
        return loader, {"ids": ids}, lambda: ids.append(random.randrange(9))

    assert_exact(tmp_path, build)


@pytest.mark.parametrize("is_tracked", [False, True])
def test_zipped_samplers_may_shuffle_one_list(tmp_path, is_tracked):
    def build():
        ids = list(range(6))
        loaders = tuple(DataLoader(range(6), 3, sampler=Changing(ids, shuffle)) for _ in "ab")
        return loaders, {"ids": ids} if is_tracked else {}

    assert_exact(tmp_path, build)


def test_a_list_that_the_script_builds_anew_takes_effect(tmp_path):
    def build(ids):
        return DataLoader(range(12), 6, sampler=Changing(list(ids), shuffle)), {}

    job(tmp_path, lambda: build(range(6)), loop={"epochs": 2})
    assert sorted(job(tmp_path, lambda: build(range(6, 12)))[-1][0][0]) == list(range(6, 12))


def test_a_list_that_cannot_be_stored_is_rebuilt(tmp_path):
    class Index(int):
        pass

    def build():
        return DataLoader(range(6), 3, sampler=Changing(list(map(Index, range(6))), shuffle)), {}

    assert_exact(tmp_path, build)


def test_saving_a_finished_run_again_keeps_its_samplers_state(tmp_path):
    def build():
        return shuffled(torch.Generator().manual_seed(0)), {}

    job(tmp_path / "b", build, loop={"epochs": 2})
    with sr.Run(tmp_path / "b") as run:
        run.track(seen=[])
        assert not list(run.steps(build()[0], epochs=2))
        run.request_save()
    assert job(tmp_path / "b", build) == job(tmp_path / "a", build)


def straight_and_stumbling(folder):
    def build():
        g = torch.Generator().manual_seed(sr.dist.get_rank())
        return (DRAWERS["stream"](g), Wrapped(shuffled(g, 8))), {}

    loop = {"epochs": 2, "sharded": True}
    return job(folder / "a", build, loop=loop), stumble(job, folder / "b", build, loop=loop)


def test_ranks_read_further_ahead_and_are_exact_too(tmp_path):
    results = run_ranks(2, straight_and_stumbling, tmp_path)
    assert all(straight == resumed for straight, resumed in results)


def wrapped_shares(folder):
    def build():
        sampler = data.DistributedSampler(range(8))
        return Wrapped(DataLoader(range(8), 2, sampler=sampler)), {}

    return job(folder / "a", build), stumble(job, folder / "b", build)


def test_a_wrapper_with_a_distributed_sampler_needs_no_flag(tmp_path):
    (first, first_again), (second, second_again) = run_ranks(2, wrapped_shares, tmp_path)
    assert (first, second) == (first_again, second_again)
    assert sorted(flat(first[:2] + second[:2])) == list(range(8))


@pytest.mark.parametrize("wrap", [lambda *a, **k: Wrapped(DataLoader(*a, **k)), Subclass])
def test_workers_that_a_wrapper_would_keep_start_anew(tmp_path, wrap):
    def build():
        return wrap(Noisy(2), 2, num_workers=1, persistent_workers=True), {}

    assert_exact(tmp_path, build, loop={"epochs": 2})


def own_subset(folder):
    def build():
        share = data.Subset(range(8), range(sr.dist.get_rank(), 8, 2))
        return DataLoader(data.ConcatDataset([share]), 4), {}

    with pytest.raises(sr.errors.UsageError, match="sharded=True"):
        job(folder / "a", build)
    return flat(job(folder / "b", build, loop={"sharded": True}))


def test_a_subset_for_each_rank_is_not_dealt_out_again(tmp_path):
    assert run_ranks(2, own_subset, tmp_path) == [[0, 2, 4, 6], [1, 3, 5, 7]]


class Jitter:
    def __init__(self, rng):
        self.rngs = [None] * 5 + [rng]

    def __call__(self, value):
        rng = self.rngs[-1]
        return value + (torch.rand((), generator=rng) if hasattr(rng, "device") else rng.random())


class Transformed(data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.transform(index)


def jittering_collator(rng):
    return lambda samples: Jitter(rng)(torch.tensor(samples, dtype=torch.float64))


AUGMENTED = {
    "transform": lambda seed, **k: DataLoader(Transformed(Jitter(random.Random(seed))), 2, **k),
    "torch": lambda seed, **k: DataLoader(
        Transformed(Jitter(torch.Generator().manual_seed(seed))), 2, **k
    ),
    "collator": lambda seed, **k: DataLoader(
        range(4), 2, collate_fn=jittering_collator(np.random.default_rng(seed)), **k
    ),
}


@pytest.mark.parametrize("loader", AUGMENTED.values(), ids=AUGMENTED)
def test_a_datasets_generator_is_exact_with_any_number_of_workers(tmp_path, loader):
    whole = job(tmp_path / "a", lambda: (loader(0), {}))
    job(tmp_path / "b", lambda: (loader(0), {}), loop={"steps": 3})
    assert job(tmp_path / "b", lambda: (loader(0, num_workers=2), {})) == whole
    assert len(set(map(repr, whole))) == 6
    assert job(tmp_path / "c", lambda: (loader(1), {})) != whole


@pytest.mark.parametrize("is_tracked", [False, True])
def test_the_body_may_change_a_samplers_weights(tmp_path, is_tracked):
    def build():
        sampler = data.WeightedRandomSampler(torch.ones(6), 6)
        tracked = {"weights": sampler.weights} if is_tracked else {}
        loader = DataLoader(range(6), 2, sampler=sampler)
        return loader, tracked, lambda: sampler.weights.uniform_().pow_(4).tolist()

    assert_exact(tmp_path, build)


class Hardest(data.Sampler):
    def __init__(self, ids, score):
        self.ids, self.score = ids, score

    def __len__(self):
        return len(self.ids)

    def __iter__(self):
        return iter(sorted(self.ids, key=self.score))


def test_an_order_may_follow_from_what_training_changes_but_not_from_another_split(tmp_path):
    def build(ids=range(6)):
        scores = torch.zeros(9)
        loader = DataLoader(range(9), 2, sampler=Hardest(list(ids), lambda i: scores[i]))
        return loader, {"scores": scores}, lambda: scores.uniform_().tolist()

    assert_exact(tmp_path, build, loop={"steps": 5})
    with pytest.raises(sr.errors.ChangeError, match="another order"):
        job(tmp_path / "b", lambda: build(range(3, 9)))
