"""Whatever a manifest, metrics.jsonl or run.json holds, only our own errors come out."""

import json
import os
import resource
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import steadyrun as sr
from steadyrun._format import _manifest
from steadyrun._session import _provenance
from steadyrun.errors import DamagedCheckpointError
from tests.faults.parsers import Specimen, edited, places
from tests.support import processes

TAGS = ["tensor", "sparse", "ndarray", "tuple", "deque", "range", "Fraction", "dict", "torch.Size"]
WORDS = st.sampled_from(["", "step", "running", "float32", "model/weight", "../run.json", "NaN"])
NUMBERS = st.sampled_from([-1, 0, 1, 2, 2**31, 2**62, 2**63, 10**400]) | st.floats()
JSON = st.recursive(
    st.none() | st.booleans() | NUMBERS | WORDS | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(WORDS, inner, max_size=3)
        | st.fixed_dictionaries({"$": st.sampled_from(TAGS), "value": inner, "items": inner})
    ),
    max_leaves=4,
)
ODD_VALUES = [(), (None,), (True,), (-1,), (2**62,), (10**400,), ([],), ("x",), ([2**62],), ({},)]


@pytest.fixture(scope="module")
def specimen(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        patch.setattr(_provenance, "_git", lambda: None)
        yield Specimen(tmp_path_factory.mktemp("specimen"))


@st.composite
def spliced(draw, original):
    start = draw(st.integers(0, len(original)))
    end = draw(st.integers(start, len(original)))
    return original[:start] + draw(st.binary(max_size=8)) + original[end:]


@st.composite
def with_another_value(draw, original):
    place = draw(st.sampled_from(list(places(json.loads(original)))))
    return edited(original, place, draw(JSON))


@given(st.data())
def test_a_manifest_with_other_bytes_is_damaged(specimen, data):
    original = specimen.originals["manifest.json"]
    specimen.manifest(data.draw(spliced(original).filter(lambda new: new != original)))
    with pytest.raises(DamagedCheckpointError, match="its own hash"):
        sr.checkpoint.load(specimen.checkpoint)


@given(st.data())
def test_any_manifest_with_a_valid_hash(specimen, data):
    specimen.sealed_manifest(data.draw(with_another_value(specimen.originals["manifest.json"])))


@given(st.data())
def test_any_metrics(specimen, data):
    rows = st.fixed_dictionaries({"step": st.integers(-1, 5) | JSON, "loss": NUMBERS | JSON})
    lines = st.lists(rows.map(json.dumps), max_size=4).map("\n".join).map(str.encode)
    specimen.metrics(data.draw(lines | spliced(specimen.originals["metrics.jsonl"])))


@given(st.data())
def test_any_record(specimen, data):
    original = specimen.originals["run.json"]
    documents = with_another_value(original).map(json.dumps).map(str.encode)
    specimen.record(data.draw(documents | spliced(original)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["manifest.json", "run.json"])
def test_odd_values_in_every_place(specimen, name):
    original = specimen.originals[name]
    for place in places(json.loads(original)):
        for value in ODD_VALUES[:: 1 if len(place) < 4 else 3]:
            document = edited(original, place, *value)
            if name == "run.json":
                specimen.record(json.dumps(document).encode())
            else:
                specimen.sealed_manifest(document)


@pytest.mark.parametrize("depth", [400, 900, 100_000])
def test_deep_nesting(specimen, depth):
    nest = b"[" * depth + b"]" * depth
    specimen.metrics(b'{"step": 1, "loss": %s}\n' % nest)
    specimen.record(specimen.originals["run.json"].replace(b'"changes": {}', b'"changes": ' + nest))
    body = specimen.originals["manifest.json"][len(_manifest.OPENING) + 32 :]
    body = body.replace(b'"model":{', b'"model":{"nest":%s,' % nest)
    specimen.manifest(_manifest.OPENING + _manifest.digest(body).encode() + body)


def _load_within_limits(folder, nodes):
    sr.checkpoint.save(folder, {"x": 0})
    original = (folder / "manifest.json").read_bytes()
    sr.checkpoint.load(folder)
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + 2**28,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
    for node in nodes:
        document = edited(original, ("state", "x"), node)
        (folder / "manifest.json").write_bytes(_manifest.seal(document))
        with pytest.raises(DamagedCheckpointError, match="malformed") as caught:
            sr.checkpoint.load(folder)
        assert not isinstance(caught.value.__cause__, MemoryError)


def test_a_small_manifest_cannot_ask_for_much_time_or_memory(tmp_path):
    endless = {"$": "range", "value": [0, 2**40, 1]}
    nodes = [
        {"$": "set", "items": endless},
        {"$": "deque", "items": endless, "maxlen": 1},
        {"$": "Fraction", "value": ["1e999999999"]},
        {"$": "numpy.dtype", "value": endless},
        {"$": "ndarray", "shape": [2**40], "dtype": "<f4", "bytes": ""},
    ]
    processes.start(_load_within_limits, tmp_path, nodes).result  # noqa: B018
