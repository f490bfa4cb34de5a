"""Feeds bytes to everything that reads one kind of file. Anything but our own errors gets out.

Hypothesis and atheris both call these.
"""

import json
import re
from collections import namedtuple
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

import numpy as np
import torch

import steadyrun as sr
from steadyrun._format import Mark, _manifest
from steadyrun._format._manifest import read_manifest
from steadyrun._format._verify import verify_checkpoint
from steadyrun._report import _summary
from steadyrun._report._checkpoints import verify_run
from steadyrun.errors import CheckpointError, FolderError
from steadyrun.metrics import _tail
from steadyrun.metrics._journal import Journal

Pair = namedtuple("Pair", "flag member")


@dataclass
class Row:
    pair: Pair


class Specimen:
    """A finished run whose checkpoint has a value of most kinds. Each method spoils one file."""

    def __init__(self, folder):
        self.folder = folder
        self.train()
        self.checkpoint = sr.checkpoint.find(folder)
        names = (self.checkpoint / "manifest.json", folder / "metrics.jsonl", folder / "run.json")
        self._files = {path: path.read_bytes() for path in names}
        self.originals = {path.name: data for path, data in self._files.items()}

    def train(self):
        with sr.Run(self.folder, {"lr": 0.1}, best="min:loss") as run:
            extras = {
                "transposed": torch.ones(2, 3).T,
                "sparse": torch.eye(2).to_sparse(),
                "arrays": [np.arange(3), np.float32(1), np.dtype("i4")],
                "torch": (torch.device("cpu"), torch.int8, torch.Size([1])),
                "plain": {1: {range(2), b"a", 1j}},
                "instances": [twice := Row(Pair(re.I, HTTPStatus.OK)), twice],
            }
            run.track(model=torch.nn.Linear(2, 1), extras=sr.state(lambda: extras, lambda _: None))
            for step in run.steps(steps=3):
                run.log(loss=1 / step)

    def manifest(self, data):
        self._replace("manifest.json", data)
        for read, source in (
            (sr.checkpoint.load, self.checkpoint),
            (sr.load_weights, self.checkpoint),
            (lambda run: sr.load_weights(run, torch.nn.Linear(2, 1), at="best"), self.folder),
            (lambda folder: verify_checkpoint(read_manifest(folder)), self.checkpoint),
            (verify_run, self.folder),
        ):
            with suppress(CheckpointError, FileNotFoundError):  # the latter says "no best"
                read(source)

    def sealed_manifest(self, document):
        """With a valid hash, so that it gets past the first check."""
        body = f'",{json.dumps(document)[1:]}'.encode()
        self.manifest(_manifest.OPENING + _manifest.digest(body).encode() + body)

    def metrics(self, data):
        path = self._replace("metrics.jsonl", data)
        with suppress(FolderError):
            steps = [row["step"] for row in sr.read_metrics(self.folder)]
            assert steps == sorted(set(steps))
        _summary.summarize(self.folder).last_values()
        _tail.last_values(path, ["loss"])
        Journal(path, Mark(), 3).add([{"step": 4, "loss": 0.5}])
        path.write_bytes(data)
        Journal.salvage(path, Mark(), 3)
        sr.read_metrics(self.folder)  # what was salvaged is sound

    def record(self, data):
        self._replace("run.json", data)
        sr.read_runs(self.folder)
        verify_run(self.folder)
        with suppress(FolderError):
            self.train()

    def _replace(self, name, data):
        for path, original in self._files.items():
            path.write_bytes(data if path.name == name else original)
        return next(path for path in self._files if path.name == name)


def places(node, path=()):
    """The path to every value in a JSON document."""
    items = node.items() if type(node) is dict else enumerate(node) if type(node) is list else ()
    for key, item in items:
        yield (*path, key)
        yield from places(item, (*path, key))


def edited(text, path, *value):
    """The document with `value` at `path`; or, given none, without that place."""
    node = document = json.loads(text)
    for key in path[:-1]:
        node = node[key]
    if value:
        [node[path[-1]]] = value
    else:
        del node[path[-1]]
    return document
