"""A resume on other data is refused, and one on the same data is not."""

import itertools
import os
import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from steadyrun.errors import ChangeError
from tests.run.test_data import batches, seeded
from tests.run.test_data_state import assert_exact
from tests.run.training import record


class Of(data.Dataset):
    def __init__(self, read, length=32):
        self.read, self.length = read, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(index)


def loader_of(read, **options):
    return DataLoader(Of(read), 8, collate_fn=len, **options)


def image(index):
    return torch.rand(3, 16, 16, generator=seeded(index))


def unrepeatable():
    return int.from_bytes(os.urandom(4), "big") / 2**32


OTHER = {
    "values": lambda k: DataLoader(torch.arange(32.0) + k / 100, 8),
    "images": lambda k: loader_of(lambda i: image(i + 100 * k)),
    "in workers": lambda k: loader_of(lambda i: {"text": f"{i} {k}"}, num_workers=1),
    "labels beside noise": lambda k: loader_of(lambda i: (unrepeatable(), i + k)),
    "split": lambda k: DataLoader(data.random_split(range(64), [32, 32], seeded(k))[0], 8),
    "one index of a split": lambda k: DataLoader(
        range(99), 8, sampler=data.SubsetRandomSampler([*range(30), 40 + k, 90])
    ),
}


@pytest.mark.parametrize("done", [2, 4], ids=["within an epoch", "between epochs"])
@pytest.mark.parametrize("build", OTHER.values(), ids=OTHER)
def test_other_data_is_refused_until_allowed(tmp_path, build, done):
    batches(tmp_path, build(0), steps=done)
    with pytest.raises(ChangeError, match=r"not what the run has trained on.*'run\.data'"):
        batches(tmp_path, build(1), steps=6)
    assert record(tmp_path)["attempts"][-1]["status"] == "refused"
    assert batches(tmp_path, build(1), steps=6, options={"allow_change": ["run.data"]})
    assert "run.data" in record(tmp_path)["attempts"][-1]["changes"]
    assert len(batches(tmp_path, build(1), steps=7)) == 1


def test_other_batches_from_a_sampler_are_refused_within_an_epoch(tmp_path):
    batches(tmp_path, DataLoader(range(6), batch_sampler=[[0, 1], [2, 3], [4, 5]]), crash_at=2)
    with pytest.raises(ChangeError, match="another order"):
        batches(tmp_path, DataLoader(range(6), batch_sampler=[[0, 1, 2], [3, 4, 5]]))


SAME = {
    "rounded": lambda k: lambda i: image(i).double().exp().log().float() if k else image(i),
    "another decoder": lambda k: lambda i: (200 * image(i) + k * image(-i).round()).byte().numpy(),
    "never the same": lambda k: lambda i: i + unrepeatable(),
    "augmented": lambda k: lambda i: i + random.random() + np.random.rand(),
    "moved": lambda k: lambda i: f"/scratch/job{k}/{i}.jpg",
}


@pytest.mark.parametrize("read", SAME.values(), ids=SAME)
def test_the_same_data_is_not_refused(tmp_path, read):
    batches(tmp_path, loader_of(read(0)), steps=2)
    assert len(batches(tmp_path, loader_of(read(1)), steps=4)) == 2


@pytest.mark.parametrize("wrap", [lambda labels: labels, lambda labels: {"labels": labels}])
def test_data_that_training_changes_is_not_other_data(tmp_path, wrap):
    def build():
        labels = np.arange(4)
        loader = DataLoader(Of(lambda i: labels[i], 4), 2)
        return loader, {"labels": wrap(labels)}, lambda: np.add(labels, 1, out=labels).tolist()

    assert_exact(tmp_path, build)


def test_looking_at_samples_disturbs_no_generator_that_the_dataset_names(tmp_path):
    def build():
        rng = np.random.default_rng(0)

        class Drawing(Of):
            def __getitem__(self, index):
                return rng.random()

        return DataLoader(Drawing(None, 4), 2), {"rng": rng}

    assert_exact(tmp_path, build)


class Lines(data.IterableDataset):
    def __init__(self, path):
        self.path, self.at = path, 0

    def __iter__(self):
        for line in self.path.read_text().split()[self.at :]:
            self.at += 1
            yield int(line)
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("done", [2, 4], ids=["within an epoch", "between epochs"])
def test_a_rewritten_file_under_a_stream_is_refused(tmp_path, done, tracked):
    def attempt(text, steps):
        (tmp_path / "lines").write_text(text)
        stream = Lines(tmp_path / "lines")
        track = {"stream": stream} if tracked else {}
        return batches(tmp_path / "run", DataLoader(stream, 2), steps=steps, track=track)

    seen = attempt("1 2 3 4 5 6 7 8", done)
    with pytest.raises(ChangeError, match="stream begins otherwise"):
        attempt("8 7 6 5 4 3 2 1", 6)
    assert seen + attempt("1  2 3 4 5 6 7 8", 6) == [[1, 2], [3, 4], [5, 6], [7, 8], [1, 2], [3, 4]]


class Streaming(data.IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return iter(self.source() if callable(self.source) else self.source)


def test_a_replay_that_differs_later_on_is_refused(tmp_path):
    batches(tmp_path, Streaming(lambda: [1, 2, 3, 4, 5, 6]), steps=5)
    with pytest.raises(ChangeError, match="batch 4 of its stream"):
        batches(tmp_path, Streaming(lambda: [1, 2, 3, 0, 5, 6]), steps=6)


def test_a_stream_that_never_repeats_goes_on_and_a_live_one_loses_no_more(tmp_path, capsys):
    noise = Streaming(lambda: (unrepeatable() for _ in range(5)))
    batches(tmp_path / "noise", noise, steps=2)
    assert len(batches(tmp_path / "noise", noise, epochs=1)) == 3
    assert "does not repeat itself" in capsys.readouterr().err
    batches(tmp_path / "live", Streaming(itertools.count()), steps=2)
    assert batches(tmp_path / "live", Streaming(itertools.count(100)), steps=3) == [102]
