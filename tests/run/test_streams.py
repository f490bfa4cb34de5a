"""Promise 1 where a stream runs out, and where its replay goes another way."""

import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import steadyrun as sr
from tests.run.test_data import OwnGenerator, batches
from tests.run.test_data_state import assert_exact, flat, job, shuffle
from tests.run.training import stumble
from tests.support.bits import leaks
from tests.support.processes import run_ranks


class Rewinding(data.IterableDataset):
    """Goes back to its start, in a new order, as it runs out."""

    def __init__(self, length):
        self.state = {"order": list(range(length)), "at": 0, "passes": 0}

    def __iter__(self):
        state = self.state
        while state["at"] < len(state["order"]):
            state["at"] += 1
            yield state["order"][state["at"] - 1] + 100 * state["passes"]
        random.shuffle(state["order"])
        state["passes"] += 1
        self.run_out()

    def run_out(self):
        self.state["at"] = 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Restarting(Rewinding):
    """Stays at its end, and starts over unless a state was just loaded."""

    goes_on = False

    def __iter__(self):
        self.state["at"] *= self.goes_on
        self.goes_on = False
        return super().__iter__()

    def run_out(self):
        pass

    def load_state_dict(self, state):
        self.state, self.goes_on = state, True


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("length", [3, 6, 7], ids=["one batch", "whole batches", "a rest"])
@pytest.mark.parametrize("kind", [Rewinding, Restarting])
def test_a_tracked_stream_runs_out_once_an_epoch(tmp_path, kind, length, drop_last):
    def build():
        stream = kind(length)
        return DataLoader(stream, 3, drop_last=drop_last), {"stream": stream}

    assert_exact(tmp_path, build)


def test_a_tracked_stream_may_outlast_the_loader_it_is_zipped_with(tmp_path):
    def build():
        stream = Rewinding(11)
        return (DataLoader(stream, 3), DataLoader(range(4), 2)), {"stream": stream}

    assert_exact(tmp_path, build)


class Shuffling(data.IterableDataset):
    def __init__(self, ids, form):
        self.ids, self.form = list(ids), form

    def __iter__(self):
        return map(self.form, shuffle(self.ids))


FORMS = {
    "number": int,
    "text": lambda i: (object(), f"file {i}"),
    "array": lambda i: {"x": np.array([i]), "tags": np.array([object()])},
    "tensor": lambda i: [torch.full((2, 2), i).t(), torch.eye(2).to_sparse()],
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_stream_may_shuffle_its_list_in_place_but_not_hold_another(tmp_path, form):
    def attempt(folder, steps, first=0):
        stream = Shuffling(range(first, first + 8), form)
        with sr.Run(tmp_path / folder) as run:
            list(run.steps(DataLoader(stream, 2, collate_fn=list), steps=steps))
        return stream.ids

    attempt("b", 6)
    with pytest.raises(sr.errors.ChangeError, match=r"stream begins otherwise.*run\.data"):
        attempt("b", 9, first=1)
    assert attempt("b", 9) == attempt("a", 9)


class Mixture(data.IterableDataset):
    """Three sources, each of which counts how often it was drawn from."""

    def __init__(self):
        self.weights, self.counts = torch.ones(3), [0, 0, 0]

    def __iter__(self):
        while sum(self.counts) < 11:
            source = torch.multinomial(self.weights, 1).item()
            self.counts[source] += 1
            yield 100 * source + self.counts[source]
        self.counts = [0, 0, 0]

    def state_dict(self):
        return {"weights": self.weights, "counts": self.counts}

    def load_state_dict(self, state):
        self.weights, self.counts = state["weights"].clone(), list(state["counts"])


def mixture(what):
    stream = Mixture()
    tracked = {"stream": stream, "state": {"weights": stream.weights}, "nothing": []}[what]

    def change():
        if what == "nothing":
            stream.weights = torch.ones(3)
        return stream.weights.uniform_().pow_(4).tolist()

    return DataLoader(stream, 3), {what: tracked}, change


@pytest.mark.parametrize("what", ["stream", "state", "nothing"])
def test_the_loop_may_change_a_streams_mixture(tmp_path, what):
    assert_exact(tmp_path, lambda: mixture(what), loop={"epochs": 2})


def test_new_workers_go_on_drawing_where_kept_ones_would_have(tmp_path):
    loader = DataLoader(OwnGenerator(), 8, num_workers=1, persistent_workers=True)
    epochs = batches(tmp_path, loader, epochs=3)
    assert len({epoch[0][0] for epoch in epochs}) == 3


class OverRanks(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples(sr.dist.get_rank()))


def on_two_ranks(folder):
    def seen(name, samples):
        def build():
            return DataLoader(OverRanks(samples), 2), {}

        whole = job(folder / name, build, loop={"epochs": 2})
        assert stumble(job, folder / f"{name}-resumed", build, loop={"epochs": 2}) == whole
        return flat(whole)[:6]

    for loader in (DataLoader(OverRanks(lambda rank: range(9)), 2), DataLoader(range(9), 2)):
        with pytest.raises(sr.errors.UsageError, match="Ranks 0 and 1 get identical batches"):
            batches(folder / "same", loader, sharded=True)
    assert batches(folder / "numbers", range(3), sharded=True) == [0, 1, 2]
    assert seen("constant", lambda rank: [1] * 6) == [1] * 6
    assert seen("header", lambda rank: [0, 0, 1, 2, 3, rank])[-1] == sr.dist.get_rank()
    assert_exact(folder / "mixture", lambda: mixture("stream"), loop={"epochs": 2})
    shares = seen("shares", lambda rank: random.sample(range(12), 12)[rank::2])
    return shares, seen("random", lambda rank: (random.randrange(2**40) for _ in range(6)))


def test_ranks_share_a_shuffle_or_sample_apart_but_never_read_the_same(tmp_path):
    (shares, drawn), (other_shares, other_drawn) = run_ranks(2, on_two_ranks, tmp_path)
    assert sorted(shares + other_shares) == list(range(12))
    assert len({*drawn, *other_drawn}) == 12


def test_a_streams_signed_urls_are_not_stored(tmp_path):
    urls = [f"https://me:hunter2hunter2@example.org/{i}.tar" for i in range(4)]
    batches(tmp_path, DataLoader(Shuffling(urls, len), 2), steps=3)
    assert not leaks(tmp_path, "hunter2")
