"""The user's own classes in a checkpoint, and values that are in several places."""

import contextlib
import enum
import json
import sys
from collections import deque, namedtuple
from dataclasses import dataclass, field, make_dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch

import steadyrun as sr
from steadyrun._format import Shared, read_manifest
from steadyrun.checkpoint import Reader
from steadyrun.errors import ChangeError
from tests.checkpoint.test_format import read, rewrite
from tests.run.training import Crash

Short = namedtuple("Transition", "state reward")
Long = namedtuple("Transition", "state reward done")


class Typed(NamedTuple):
    state: np.ndarray


class Outcome(enum.Enum):
    WON = 1
    LOST = object()


class Mode(str, enum.Enum):
    FAST = "fast"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


@dataclass(frozen=True, slots=True)
class Key:
    level: int
    outcome: Outcome


@dataclass
class Episode:
    rewards: list
    unset: int = field(init=False, repr=False, compare=False)

    def __post_init__(self):
        self.first = self.rewards.pop(0)


@pytest.mark.parametrize("load", [sr.checkpoint.load, read])
def test_instances_come_back_as_their_own_classes(tmp_path, load):
    @dataclass(slots=True)
    class Local:
        weight: torch.Tensor

    values = [
        *(Short(torch.ones(()), 0.5), Long(1, 2, True), Typed(np.ones(1)), Local(torch.ones(()))),
        *(Outcome.LOST, Mode.FAST, Access.READ | Access.WRITE, Access(0), Episode([1, 2])),
        *({Key(1, Outcome.WON): 2}, {Key(2, Outcome.LOST), Mode.FAST}),
    ]
    sr.checkpoint.save(tmp_path, {"values": values})
    loaded = load(tmp_path)["values"]
    assert loaded == values and list(map(type, loaded)) == list(map(type, values))
    assert vars(loaded[8]) == {"rewards": [2], "first": 1}


def test_without_the_class_nothing_is_imported(tmp_path, monkeypatch):
    values = [Short(1, 2), Episode([1, 2]), Mode.FAST, Outcome.LOST, {Key(1, Outcome.WON)}]
    sr.checkpoint.save(tmp_path / "c", {"values": values})
    (tmp_path / "elsewhere.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)

    def move(document):
        document["state"] = json.loads(json.dumps(document["state"]).replace(__name__, "elsewhere"))

    rewrite(tmp_path / "c", move)
    plain = [(1, 2), {"rewards": [2], "first": 1}, "fast", "LOST", {(("level", 1), ("outcome", 1))}]
    assert repr(sr.checkpoint.load(tmp_path / "c")["values"]) == repr(plain)
    with pytest.raises(ChangeError, match=r"values\[0\] .* Transition of the module elsewhere"):
        read(tmp_path / "c")
    assert "elsewhere" not in sys.modules


@pytest.mark.parametrize("name", ["subprocess:Popen", "os:system", "builtins:object"])
def test_a_file_can_name_no_other_kind_of_class(tmp_path, name):
    sr.checkpoint.save(tmp_path, {"x": Episode([1, 2])})
    rewrite(tmp_path, lambda document: document["state"]["x"].update({"class": name}))
    assert type(sr.checkpoint.load(tmp_path)["x"]) is dict


def test_a_class_may_gain_only_fields_that_have_a_default(tmp_path, monkeypatch):
    def define(*fields):
        cls = make_dataclass("Episode", fields)
        monkeypatch.setitem(globals(), "Renamed", cls)
        return cls

    sr.checkpoint.save(tmp_path, {})
    node = {"$": "dataclass", "class": f"{__name__}:Renamed", "fields": {"a": 1}}
    rewrite(tmp_path, lambda document: document.update(state={"x": node}))
    wider = define("a", ("b", int, 7))
    assert read(tmp_path)["x"] == wider(1, 7)
    for fields in (["a", "b"], ["b"]):
        define(*fields)
        with pytest.raises(ChangeError, match="with a, and no such class"):
            read(tmp_path)


@pytest.mark.parametrize("load", [sr.checkpoint.load, read])
@pytest.mark.parametrize(
    "make", [list, dict, set, deque, bytearray, lambda: np.zeros(99), lambda: Episode([1])]
)
def test_what_is_in_two_places_stays_one(tmp_path, load, make):
    one = make()
    sr.checkpoint.save(tmp_path, {"a": [one, make(), Short(one, 0)], "b": {1: one}})
    state = load(tmp_path)
    assert state["a"][0] is state["a"][2].state is state["b"][1] is not state["a"][1]


def test_parts_are_read_alone_or_linked(tmp_path):
    rows = [torch.ones(2)]
    sr.checkpoint.save(tmp_path, {"a": {"rows": rows}, "b": [rows], "c": rows[0]})
    reader, shared = Reader(read_manifest(tmp_path)), Shared()
    assert reader.read("b", 0, 0).tolist() == [1, 1]
    assert reader.read("a")["rows"] is not reader.read("a")["rows"]
    a, b, c = (reader.read(name, shared=shared) for name in "abc")
    assert a["rows"] is b[0] and c.data_ptr() == b[0][0].data_ptr()


def test_extra_state_of_the_users_class_is_among_the_weights(tmp_path):
    class Layer(torch.nn.Linear):
        def get_extra_state(self):
            return Short(torch.ones(2), 3)

    with sr.Run(tmp_path) as run:
        run.track(model=Layer(1, 1))
        list(run.steps(steps=1))
    assert sr.load_weights(tmp_path)["_extra_state"].state.tolist() == [1, 1]


class Collector:
    def __init__(self):
        self.rows = None

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


def test_a_resume_keeps_what_training_shared_between_tracked_names(tmp_path):
    def train(folder, crash_at=None):
        with contextlib.suppress(Crash), sr.Run(folder, save_every=1) as run:
            collector, state, rows, replay = Collector(), {}, [], deque()
            run.track(collector=collector, state=state, rows=rows, replay=replay)
            for step in run.steps(steps=3):
                if step == crash_at:
                    raise Crash
                if step == 1:
                    collector.rows = state["rows"] = rows
                    state["episode"], state["sum"] = Episode([0]), torch.zeros(())
                    replay.append(Short(state["episode"], state["sum"]))
                rows.append(Outcome.WON)
                state["episode"].rewards.append(step)
                state["sum"] += step
        return collector.rows, state, rows, replay

    train(tmp_path / "resumed", 3)
    assert train(tmp_path / "resumed") == train(tmp_path / "straight")
