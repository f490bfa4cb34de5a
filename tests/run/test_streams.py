"""Promise 1 where a stream runs out, and where its replay goes another way."""

import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import steadyrun as sr
from tests.run.test_data_state import assert_exact, shuffle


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
    def __init__(self, pick, form):
        self.ids, self.pick, self.form = list(range(8)), pick, form

    def __iter__(self):
        return map(self.form, shuffle(self.pick(self.ids)))


FORMS = {
    "number": int,
    "text": lambda i: (object(), f"file {i}"),
    "array": lambda i: {"x": np.array([i]), "tags": np.array([object()])},
    "tensor": lambda i: [torch.full((2, 2), i).t(), torch.eye(2).to_sparse()],
}


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_replay_that_gives_other_samples_is_warned_of(tmp_path, capsys, form, in_place):
    for steps in (6, 7):
        with sr.Run(tmp_path) as run:
            stream = Shuffling((lambda ids: ids) if in_place else list, form)
            list(run.steps(DataLoader(stream, 2, collate_fn=list), steps=steps))
    assert ("The stream begins otherwise" in capsys.readouterr().err) == in_place
