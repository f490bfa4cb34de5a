"""Promises 1 and 2, for every kind of loader."""

import itertools
import multiprocessing
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import steadyrun as sr
from steadyrun.errors import ChangeError
from tests.run.training import (
    Crash,
    Noisy,
    NoisyStream,
    column,
    crash,
    noise,
    shuffled,
    stumble,
    train,
)
from tests.support.bits import bits, outcome

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Lazy(data.Sampler):
    def __iter__(self):
        return (random.randrange(10) for _ in range(10))


class ShufflesInPlace(data.Sampler):
    def __init__(self):
        self.order, self.rng, self.passes = list(range(10)), np.random.default_rng(3), 0

    def __len__(self):
        return 10

    def __iter__(self):
        self.rng.shuffle(self.order)
        yield from ((index + self.passes) % 10 for index in self.order)
        self.passes += 1


class Buckets(data.Sampler):
    def __iter__(self):
        order, batch = np.random.permutation(10).tolist(), []
        for start, stop in ((0, 1), (1, 6), (6, 10)):
            batch[:] = order[start:stop]
            yield batch


class Endless(data.Sampler):
    def __iter__(self):
        return (torch.randint(10, ()).item() for _ in itertools.count())


class InBulk(Noisy):
    def __getitems__(self, indices):
        return [Noisy.__getitem__(self, -index) for index in indices]


class ByEpoch(Noisy):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return super().__getitem__(index) + self.epoch


class OwnGenerator(NoisyStream):
    def __init__(self):
        self.rng = random.Random(1)

    def __iter__(self):
        return (Noisy()[self.rng.random()] for _ in range(8))


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


def noisy_collate(samples):
    return torch.stack(samples) * noise()


def seeded(seed):
    return torch.Generator().manual_seed(seed)


LOADERS = {
    "in order": lambda: DataLoader(Noisy(), 3),
    "shuffled": shuffled,
    "drop_last": partial(shuffled, drop_last=True),
    "own generator": lambda: shuffled(generator=seeded(5)),
    "weighted": lambda: DataLoader(Noisy(), 3, sampler=data.WeightedRandomSampler(range(10), 8)),
    "distributed": lambda: DataLoader(Noisy(), 2, sampler=data.DistributedSampler(Noisy(), 2, 1)),
    "lazy sampler": lambda: DataLoader(Noisy(), 3, sampler=Lazy()),
    "sampler with a memory": lambda: DataLoader(Noisy(), 3, sampler=ShufflesInPlace()),
    "batch sampler": lambda: DataLoader(Noisy(), batch_sampler=Buckets()),
    "unbatched": lambda: DataLoader(Noisy(3), batch_size=None, shuffle=True),
    "collate_fn": partial(shuffled, collate_fn=noisy_collate),
    "__getitems__": lambda: DataLoader(InBulk(), 3, shuffle=True),
    "set_epoch": lambda: DataLoader(data.Subset(ByEpoch(), range(7)), 3),
    "tensors": lambda: DataLoader(data.TensorDataset(torch.randn(10, 3)), 3, shuffle=True),
    "list": lambda: list(torch.randn(3, 2, 3)),
    "subclass": lambda: Doubling(Noisy(), 3, shuffle=True, generator=seeded(1)),
    "stream": lambda: DataLoader(NoisyStream(), 3),
    "stream with a generator": lambda: DataLoader(OwnGenerator(), 3),
    "zipped": lambda: (shuffled(), DataLoader(NoisyStream(20), 2), DataLoader(Noisy(6), 2)),
    "workers": partial(shuffled, num_workers=2),
    "persistent": partial(shuffled, num_workers=2, persistent_workers=True),
    "persistent set_epoch": lambda: DataLoader(
        ByEpoch(6), 3, num_workers=1, persistent_workers=True
    ),
    "stream with workers": lambda: DataLoader(NoisyStream(), 3, num_workers=2),
}


# Only where an epoch leaves something behind is the third unlike the second.
REMEMBER = {"own generator", "sampler with a memory", "subclass", "stream with a generator"}


@pytest.mark.parametrize("name", LOADERS)
def test_a_resume_from_every_step_is_exact(tmp_path, name):
    loader, loop = LOADERS[name], {"epochs": 3 if name in REMEMBER else 2}
    others = set(multiprocessing.active_children())
    steps = train(tmp_path / "a", loader, loop=loop)
    assert set(multiprocessing.active_children()) <= others, "a worker outlived its run"
    assert stumble(train, tmp_path / "b", loader, loop=loop) == steps
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")
    assert {sum(column(tmp_path / "b", key)) for key in ("start", "end")} == {loop["epochs"]}


@pytest.mark.parametrize(
    ("loader", "loop"),
    [
        (shuffled, {"epochs": 3, "accumulate": 3}),
        (LOADERS["stream"], {"epochs": 2, "accumulate": 3}),
        (shuffled, {"steps": 6}),
        (lambda: DataLoader(Noisy(), 3000, sampler=Endless()), {"steps": 4}),
    ],
)
def test_other_loops_resume_exactly(tmp_path, loader, loop):
    train(tmp_path / "a", loader, loop=loop)
    stumble(train, tmp_path / "b", loader, loop=loop)
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def test_the_number_of_workers_may_change(tmp_path, uninterrupted):
    crash(train, tmp_path, 3, partial(shuffled, num_workers=4))
    crash(train, tmp_path, 7, partial(shuffled, num_workers=2, persistent_workers=True))
    train(tmp_path)
    assert outcome(tmp_path) == uninterrupted


@pytest.mark.slow
def test_spawned_workers_give_the_same_bits(tmp_path, uninterrupted):
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    crash(train, tmp_path, 6, partial(shuffled, **options))
    train(tmp_path, partial(shuffled, **options))
    assert outcome(tmp_path) == uninterrupted


def batches(folder, loader, *, crash_at=None, options=None, track=None, **loop):
    """What one attempt hands to the loop."""
    seen = []
    try:
        with sr.Run(folder, **{"save_every": 1, **(options or {})}) as run:
            run.track(**(track or {}))
            for batch in run.steps(loader, **loop):
                if run.step == crash_at:
                    raise Crash
                seen.append(batch.tolist() if torch.is_tensor(batch) else batch)
    except Crash:
        pass
    return seen


def test_each_epoch_and_seed_has_its_own_permutation(tmp_path):
    loader = DataLoader(range(100), 100, shuffle=True)
    orders = [
        tuple(order)
        for seed in (0, 1)
        for order in batches(tmp_path / str(seed), loader, epochs=3, options={"seed": seed})
    ]
    assert len(set(orders)) == 6
    assert all(sorted(order) == list(range(100)) for order in orders)


def test_every_sample_step_and_generator_draws_anew(tmp_path):
    draws = []
    with sr.Run(tmp_path) as run:
        for x in run.steps(DataLoader(Noisy(6), 2, num_workers=2), epochs=2):
            draws += [*x[:, 1].tolist(), random.random(), np.random.rand(), torch.rand(()).item()]
    assert len(set(draws)) == len(draws) == 30


class Counted(data.Dataset):
    def __init__(self, length):
        self.reads = torch.zeros(length, dtype=torch.int32).share_memory_()

    def __len__(self):
        return len(self.reads)

    def __getitem__(self, index):
        self.reads[index] += 1
        return index


@pytest.mark.parametrize("workers", [0, 4])
def test_consumed_samples_are_not_read_again(tmp_path, workers):
    options = {"save_every": "1h"}
    plain = DataLoader(range(5020), shuffle=True, collate_fn=list)
    before = batches(tmp_path, plain, steps=5000, options=options)
    dataset = Counted(5020)
    loader = DataLoader(dataset, shuffle=True, collate_fn=list, num_workers=workers)
    after = batches(tmp_path, loader, epochs=1, options=options)
    assert sorted(before + after) == [[index] for index in range(5020)]
    dataset.reads[[index for [index] in after]] -= 1
    assert dataset.reads.min() == 0 and dataset.reads.sum() == 8  # by which it is known again


def test_a_checkpoint_on_an_epochs_last_batch_skips_nothing(tmp_path):
    loader = DataLoader(range(6), 2)
    assert len(batches(tmp_path, loader, epochs=3, crash_at=4)) == 3
    assert batches(tmp_path, loader, epochs=3) == 2 * [[0, 1], [2, 3], [4, 5]]
    assert batches(tmp_path, loader, epochs=5) == 2 * [[0, 1], [2, 3], [4, 5]]


def test_a_stream_goes_on_in_its_third_pass_and_shows_the_replay(tmp_path, capsys):
    loader = DataLoader(NoisyStream(10))
    batches(tmp_path, loader, steps=35, crash_at=26)
    rest = batches(tmp_path, loader, steps=35)
    assert [batch[0][0] for batch in rest] == [5, 6, 7, 8, 9, 0, 1, 2, 3, 4]
    assert "Replaying the stream" in capsys.readouterr().err


class Resumable(data.IterableDataset):
    def __init__(self):
        self.position = self.reads = 0

    def __iter__(self):
        while self.position < 6:
            self.position += 1
            self.reads += 1
            yield self.position
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("done", range(1, 6))
def test_a_tracked_stream_resumes_by_its_own_state(tmp_path, done):
    def attempt(**options):
        stream = Resumable()
        loader = DataLoader(stream, 2)
        return batches(tmp_path, loader, epochs=2, track={"stream": stream}, **options), stream

    before, _ = attempt(crash_at=done + 1)
    after, stream = attempt()
    assert before + after == 2 * [[1, 2], [3, 4], [5, 6]]
    assert stream.reads == 2 * len(after)


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("done", [2, 4, 5])
def test_a_tracked_stateful_dataloader_resumes_with_workers(tmp_path, done):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def attempt(folder, **options):
        loader = StatefulDataLoader(Resumable(), 3, num_workers=2)
        return batches(tmp_path / folder, loader, epochs=2, track={"loader": loader}, **options)

    assert attempt("b", crash_at=done + 1) + attempt("b") == attempt("a")


def test_a_tracked_stream_in_workers_is_refused(tmp_path):
    stream = Resumable()
    with pytest.raises(ValueError, match="its state lives in the workers"):
        batches(tmp_path, DataLoader(stream, num_workers=1), track={"stream": stream})


def test_a_stream_cannot_change_its_workers_mid_epoch_unless_that_is_given_up(tmp_path):
    batches(tmp_path, DataLoader(NoisyStream(), 5), epochs=2, crash_at=2)
    changed = DataLoader(NoisyStream(), 5, num_workers=2)
    with pytest.raises(ChangeError, match=r"num_workers=0.*num_workers=2.*run\.position"):
        batches(tmp_path, changed, epochs=2)
    assert len(batches(tmp_path, changed, epochs=2, options={"allow_change": "run.position"})) == 2


def test_a_stream_that_has_shrunk_is_refused(tmp_path):
    batches(tmp_path, NoisyStream(10), crash_at=8)
    with pytest.raises(ChangeError, match="ended after 5 batches, but the run had read 7"):
        batches(tmp_path, NoisyStream(5))


def test_a_generator_shared_by_the_loader_and_the_body_is_exact(tmp_path):
    def job(folder, hook):
        generator = seeded(1)
        with sr.Run(folder, save_every=1) as run:
            run.track(generator=generator)
            for x in run.steps(DataLoader(range(3), shuffle=True, generator=generator), epochs=3):
                run.log(x=x, draw=torch.rand((), generator=generator))
                hook(run)

    job(tmp_path / "a", lambda run: None)
    stumble(job, tmp_path / "b")
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def test_accumulate_ends_a_group_with_its_epoch(tmp_path):
    groups = batches(tmp_path, DataLoader(range(10), collate_fn=sum), epochs=2, accumulate=4)
    assert groups == 2 * [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


@pytest.mark.parametrize("drop_last", [False, True])
def test_calculate_steps_is_what_a_run_takes(tmp_path, drop_last):
    loader = DataLoader(range(23), 2, drop_last=drop_last)
    expected = sr.schedule.calculate_steps(2, 23, 1, 2, drop_last=drop_last, accumulate=11)
    assert len(batches(tmp_path, loader, epochs=2, accumulate=11)) == expected


def test_without_a_loader_the_steps_are_numbers(tmp_path):
    assert batches(tmp_path, None, steps=5, crash_at=3) == [1, 2]
    assert batches(tmp_path, None, steps=5) == [3, 4, 5]


def test_indexing_a_tensor_dataset_gives_what_collating_does(tmp_path):
    columns = [torch.randn(7, 2, 3), torch.arange(7), torch.rand(7) > 0.5, torch.randn(7).half()]
    loader = DataLoader(data.TensorDataset(*columns), 3)
    assert bits(batches(tmp_path, loader)) == bits(list(loader))


class Marked(Noisy):
    def __getitem__(self, index):
        return self.mark


def set_mark(worker_id):
    data.get_worker_info().dataset.mark = 100 + worker_id


def test_workers_get_the_users_own_dataset_and_init_function(tmp_path):
    loader = DataLoader(Marked(2), num_workers=2, worker_init_fn=set_mark)
    assert batches(tmp_path, loader) == [[100], [101]]


def test_evaluation_inside_the_loop_leaves_the_data_alone(tmp_path, uninterrupted):
    train(tmp_path, hook=lambda run: list(shuffled()))
    assert outcome(tmp_path) == uninterrupted


def test_what_follows_the_loop_draws_alike_in_every_attempt(tmp_path):
    def draw_after_loop():
        train(tmp_path)
        return noise()

    assert draw_after_loop() == draw_after_loop()


@pytest.mark.parametrize(
    ("loader", "loop", "error", "message"),
    [
        (iter([1]), {}, TypeError, "one-shot iterator"),
        (enumerate([1]), {}, TypeError, "without iter.., enumerate"),
        (Noisy(), {}, TypeError, "Wrap a dataset in DataLoader"),
        (100, {}, TypeError, r"steps\(steps=N\)"),
        ((), {}, ValueError, "empty tuple"),
        (DataLoader([]), {"epochs": 2}, ValueError, "loader is empty"),
        (DataLoader([1], 2, drop_last=True), {"steps": 2}, ValueError, "drop_last"),
        (DataLoader(NoisyStream(0)), {"steps": 2}, ValueError, "loader is empty"),
        (None, {"epochs": 2}, ValueError, "need a loader"),
        ([1], {"accumulate": 0}, ValueError, "accumulate must be at least 1"),
        ([1], {"epochs": 1.5}, TypeError, "epochs must be an integer"),
    ],
)
def test_bad_loops_are_explained(tmp_path, loader, loop, error, message):
    with pytest.raises(error, match=message):
        batches(tmp_path, loader, **loop)


def test_tracking_a_samplers_state_does_no_harm(tmp_path):
    def attempt(folder, **options):
        sampler = ShufflesInPlace()
        passes = sr.state(lambda: sampler.passes, lambda value: setattr(sampler, "passes", value))
        track = {"rng": sampler.rng, "passes": passes}
        loader = DataLoader(range(10), 5, sampler=sampler)
        return batches(tmp_path / folder, loader, epochs=4, track=track, **options)

    assert attempt("b", crash_at=4) + attempt("b", crash_at=5) + attempt("b") == attempt("a")


@pytest.mark.parametrize(
    "sample",
    [
        lambda i: (torch.full((2,), i), torch.tensor(i > 1)),
        lambda i: (torch.ones(1), i, i / 2, str(i), np.arange(2), {"a": (torch.ones(()), i)}),
        lambda i: (torch.ones(1), i) if i == 0 else [torch.ones(1), i],
        lambda i: [torch.ones(1), i],
    ],
)
def test_batches_are_collated_as_the_loader_would(tmp_path, sample):
    loader = DataLoader([sample(i) for i in range(5)], 3)
    with sr.Run(tmp_path) as run:
        assert bits(list(run.steps(loader))) == bits(list(loader))


@pytest.mark.parametrize("kind", [torch.Tensor, tuple])
def test_a_way_to_collate_that_the_user_has_registered_is_used(tmp_path, monkeypatch, kind):
    ways = torch.utils.data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(ways, kind, lambda batch, collate_fn_map: len(batch))
    loader = DataLoader(torch.utils.data.TensorDataset(torch.ones(5)), 3)
    with sr.Run(tmp_path) as run:
        assert bits(list(run.steps(loader))) == bits(list(loader))
