"""A feed under nested loops: the script's code between epochs, `break`, and a loader an epoch."""

import copy
import itertools
import multiprocessing
import random

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from steadyrun._data import Context, Feed
from steadyrun.dist import Team
from tests.run.test_data import ByEpoch, Counted, Endless, OwnGenerator, ShufflesInPlace, seeded
from tests.run.test_data_state import DrawingForever, Wrapped
from tests.run.test_streams import Restarting, Rewinding, Shuffling
from tests.run.training import shuffled

EPOCHS = 4


def feed_of(loader, epoch=0, tracked=None, seed=0, accumulate=None):
    def holds(obj):
        return obj is tracked

    context = Context(seed, Team(), torch.device("cpu"), False, holds, lambda *_: None, nested=True)
    return Feed(loader, accumulate, context, epoch)


def nothing(loader, epoch):
    pass


def script(build, start=None, *, cap=None, before=nothing, after=nothing, tracks=False):
    """The batches, and a checkpoint for each: in mid-epoch, or after the epoch's last code."""
    loader, feed, seen, saved = build(), None, [], []
    stream = loader.dataset if tracks else None
    first, done, position, own = copy.deepcopy(start) or (0, 0, None, None)
    if own is not None:
        stream.load_state_dict(own)

    def save():
        state = feed.epoch, done, feed.state(), stream and stream.state_dict()
        saved.append((len(seen), copy.deepcopy(state)))

    for epoch in range(first, EPOCHS):
        before(loader, epoch)
        if feed is None:
            feed = feed_of(loader, tracked=stream)
            assert not position or not feed.load(position, [])
        for step in feed.batches() if done != cap else ():
            feed.commit(step)
            seen.append(step.payload.tolist())
            done += 1
            if not step.epoch_end:
                save()
            if done == cap:
                break
        if feed.epoch == epoch:
            feed.end_epoch()
        after(loader, epoch)
        done = 0
        save()
    feed.close()
    return seen, saved


def assert_resumes_anywhere(build, **options):
    whole, saved = script(build, **options)
    for count, checkpoint in saved[:-1]:
        rest, later = script(build, checkpoint, **options)
        assert rest == whole[count:]
        more, checkpoint = later[0]
        assert checkpoint[0] == EPOCHS or script(build, checkpoint, **options)[0] == rest[more:]
    return whole


BROKEN_OFF = {
    "own generator": lambda: shuffled(generator=seeded(1)),
    "memory": lambda: DataLoader(range(20), 2, sampler=ShufflesInPlace()),
    "endless": lambda: DataLoader(range(500), 2, sampler=DrawingForever(seeded(1))),
    "endless and global": lambda: DataLoader(range(10), 2, sampler=Endless()),
    "wrapper": lambda: Wrapped(shuffled(generator=seeded(1))),
    "stream with a generator": lambda: DataLoader(OwnGenerator(), 2),
    "stream with a list": lambda: DataLoader(Shuffling(range(9), int), 2),
    "stream that goes on": lambda: DataLoader(Rewinding(9), 2),
}


@pytest.mark.parametrize("build", BROKEN_OFF.values(), ids=BROKEN_OFF)
def test_the_epoch_after_a_break_does_not_depend_on_a_resume(build):
    assert len(assert_resumes_anywhere(build, cap=2)) == 2 * EPOCHS


@pytest.mark.parametrize("kind", [Rewinding, Restarting])
def test_a_tracked_stream_may_be_broken_off(kind):
    assert_resumes_anywhere(lambda: DataLoader(kind(9), 2), cap=2, tracks=True)


def weighted():
    return DataLoader(range(8), 4, sampler=data.WeightedRandomSampler([1.0] * 8, 8))


def favour_one_half(loader, epoch):
    loader.sampler.weights = torch.tensor([1.0, 0.0] * 4).roll(epoch)


def reseed(loader, epoch):
    loader.generator.manual_seed(epoch)


def transform(loader, epoch):
    loader.dataset.scale = 1 + epoch // 2


class Scaled(data.Dataset):
    scale = 1

    def __init__(self):
        self.rng = random.Random(0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.scale * index + self.rng.random()


BETWEEN = {
    "weights before": (weighted, {"before": favour_one_half}),
    "weights after": (weighted, {"after": favour_one_half}),
    "reseeded": (lambda: shuffled(generator=seeded(9)), {"before": reseed}),
    "transform": (lambda: DataLoader(Scaled(), 2), {"before": transform}),
    "validation": (lambda: shuffled(generator=seeded(9)), {"after": lambda one, _: list(one)}),
    "validation on the dataset": (
        lambda: DataLoader(Scaled(), 2),
        {"after": lambda one, _: list(one)},
    ),
}


@pytest.mark.parametrize(("build", "code"), BETWEEN.values(), ids=BETWEEN)
def test_code_between_epochs_counts_once(build, code):
    assert_resumes_anywhere(build, **code)


def test_persistent_workers_see_a_new_transform():
    def build(**options):
        return lambda: DataLoader(Scaled(), 4, **options)

    kept = build(num_workers=1, persistent_workers=True)
    assert script(kept, before=transform)[0] == script(build(), before=transform)[0]


def take(feed, count=None):
    steps = itertools.islice(feed.batches(), count)
    return [feed.commit(step) or step.payload.tolist() for step in steps]


def test_a_loader_for_each_epoch_has_that_epochs_order_and_resumes():
    def build():
        return DataLoader(ByEpoch(), 3, shuffle=True)

    whole, fresh, resumed = feed_of(build()), feed_of(build(), 2), feed_of(build(), 2)
    third = [take(whole) for _ in range(3)][2]
    head = take(fresh, 1)
    resumed.load(fresh.state(), [])
    assert head + take(resumed) == third


def test_nothing_of_the_next_epoch_is_read_early_and_a_break_ends_the_workers():
    dataset, others = Counted(40), set(multiprocessing.active_children())
    feed = feed_of(DataLoader(dataset, 4, num_workers=1), accumulate=3)
    assert feed.steps_per_epoch == 4
    assert len([feed.commit(step) for step in feed.batches()]) == 4
    assert dataset.reads.sum() == 40 + 16  # with the samples that it is known again by
    abandoned = feed.batches()
    feed.commit(next(abandoned))
    feed.end_epoch()
    assert set(multiprocessing.active_children()) <= others
    assert feed_of(DataLoader(Rewinding(3))).steps_per_epoch is None


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_new_seed_reorders_what_remains_and_resumes_exactly(shuffle):
    def go_on(earlier, seed):
        feed = feed_of(DataLoader(range(40), 4, shuffle=shuffle), seed=seed)
        if earlier:
            feed.load(copy.deepcopy(earlier.state()), [])
        return feed

    seen = take(first := go_on(None, 1), 2)
    old, new = take(go_on(first, 1)), take(go_on(first, 2))
    assert (old != new) == shuffle
    seen += take(second := go_on(first, 2), 3)
    assert seen[2:] + take(go_on(second, 2)) == new
    seen += take(third := go_on(second, 3), 1)
    assert sorted(itertools.chain(*seen, *take(go_on(third, 3)))) == list(range(40))
