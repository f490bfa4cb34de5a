"""The mirror when things go wrong: a kill at each write, and a network that cannot be trusted."""

import os
import random
import shutil
import signal
import threading
import time
from contextlib import closing

import pytest
import torch

import steadyrun as sr
from steadyrun._store import Conflict, FolderStore, _address, _bucket, _s3, open_store, unwatched
from steadyrun.checkpoint._mirror import _background
from steadyrun.errors import FolderError
from tests.remote.runs import moved, record, sound_steps, steadyrun, train, tree
from tests.support import processes
from tests.support.s3 import BUCKET, KEY, SECRET, client


@pytest.fixture
def bucket(s3_port):
    with closing(client(s3_port)) as s3:
        yield s3


def heavy(folder, steps=4, **options):
    """12 MB of weights, with twice that in the optimizer."""
    with sr.Run(folder, save_every=2, **options) as run:
        model = torch.nn.Linear(1000, 3000)
        run.track(model=model, opt=(opt := torch.optim.Adam(model.parameters())))
        for _ in run.steps(steps=steps):
            model(torch.randn(1000)).sum().backward()
            opt.step()
    return model.state_dict()


def with_parts(*arguments, **options):
    _s3._WHOLE = _s3._PART = 5 * 2**20
    return heavy(*arguments, **options)


def test_a_kill_at_any_write_leaves_the_mirror_resumable(tmp_path, monkeypatch):
    """Through a rollback, to steps that the mirror has already. Each state is tried afresh."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # only a power cut would tell
    mirror, states, one_at_a_time = tmp_path / "mirror", [], threading.RLock()

    def rolls_back(run):
        if run.step == 7:
            run.rollback(steps=3)

    def keeps_pace(run):
        if run.step == 7:
            processes.wait_until(lambda: record(run.dir)["mirror"]["checkpoint"] == 6)
        rolls_back(run)

    def noting(change):
        def changed(store, *arguments):
            with one_at_a_time:
                result = change(store, *arguments)
                place = tmp_path / f"state-{len(states)}"
                states.append(shutil.copytree(mirror, place, ignore=lambda *_: [".transfer"]))
                return result

        return changed

    expected = train(tmp_path / "whole", steps=9, each=rolls_back)
    with monkeypatch.context() as patch:
        delete = noting(FolderStore.delete)

        def in_two_halves(store, names):
            delete(store, names[:1])
            if names[1:]:
                delete(store, names[1:])

        patch.setattr(FolderStore, "write", noting(FolderStore.write))
        patch.setattr(FolderStore, "delete", in_two_halves)
        train(tmp_path / "a", steps=9, each=keeps_pace, mirror=mirror)

    starts = []
    for state in states:
        fresh = state.with_suffix(".run")
        assert train(fresh, steps=9, each=rolls_back, mirror=state) == expected
        starts.append(record(fresh)["attempts"][-1]["from_step"])
        folders = {int(path.name.removeprefix("step-")) for path in state.glob("checkpoints/*")}
        assert sound_steps(state) == sorted(folders)
        assert {3, 9} <= folders and len(folders) <= 3
    assert starts[0] == 0 and 6 in starts and starts[-1] == 9
    assert 0 not in starts[starts.index(6) :]


def test_a_write_replaces_only_the_version_that_it_names(far, tmp_path):
    store, name = open_store(far), "a folder/it's $here"
    for text in ("one", "two"):
        (tmp_path / text).write_text(text)
    assert store.version(name) is None
    first = store.write(name, tmp_path / "one", None)
    second = store.write(name, tmp_path / "two", first)
    assert first != second == store.version(name)
    for place, stale in ((name, None), (name, first), ("other", first)):
        with pytest.raises(Conflict):
            store.write(place, tmp_path / "one", stale)
    store.get([name], tmp_path / "got", unwatched)
    assert tree(tmp_path / "got") == {name: b"two"}


@pytest.mark.slow
def test_a_bucket_of_which_only_fsspec_knows(s3, tmp_path, uninterrupted, monkeypatch):
    """The calls that gs:// and az:// get."""
    monkeypatch.setattr(_address, "S3Store", _bucket.BucketStore)
    train(tmp_path / "a", stop_at=7, mirror=s3)
    assert train(tmp_path / "b", mirror=s3) == uninterrupted
    assert [one["step"] for one in moved("show", s3)["checkpoints"]] == [3, 14, 16]


@pytest.mark.slow
def test_cuts_delays_and_refusals_cost_only_time(s3, proxy, tmp_path, uninterrupted):
    dice = random.Random(0)

    def fault(request):
        time.sleep(dice.random() / 100)
        return dice.choice(["503", "cut", "lost", "half", *[None] * 12])

    proxy.fault = fault
    train(tmp_path / "a", stop_at=7, mirror=s3)
    assert train(tmp_path / "b", mirror=s3) == uninterrupted
    assert record(tmp_path / "b")["attempts"][-1]["from_step"] == 7
    moved("pull", s3, tmp_path / "copy")
    assert sound_steps(tmp_path / "copy") == [3, 14, 16]


@pytest.mark.slow
def test_a_download_goes_on_where_it_was_cut_and_ends_with_the_object(s3, proxy, tmp_path):
    store, data, faults = open_store(s3), random.Random(0).randbytes(2**22), ["half"] * 3
    (target := tmp_path / "file").write_bytes(data)
    store.write("file", target, None)
    target.write_bytes(b"")
    proxy.fault = lambda request: faults.pop() if faults else None
    store.get_part("file", [(0, len(data))], target, (counts := []).append)
    store.get_part("file", [(len(data) + 1, 5)], target, counts.append)
    assert target.read_bytes() == data and sum(counts) == len(data) and not faults


@pytest.mark.slow
def test_a_bit_that_flips_on_the_way_up_is_sent_again(s3, proxy, tmp_path):
    faults = ["flip"]
    proxy.fault = lambda r: faults.pop() if faults and r.path.endswith(".safetensors") else None
    train(tmp_path / "a", steps=2, log=False, mirror=s3)
    moved("pull", s3, tmp_path / "copy")
    assert not faults and sound_steps(tmp_path / "copy") == [2]


@pytest.mark.slow
def test_a_server_without_conditional_writes_will_do(s3, proxy, tmp_path):
    store, faults = open_store(s3), ["501"]
    proxy.fault = lambda request: faults.pop() if faults else None
    (tmp_path / "text").write_text("one")
    assert store.write("name", tmp_path / "text", None) == store.version("name")
    with pytest.raises(Conflict):
        store.write("name", tmp_path / "text", None)


@pytest.mark.slow
def test_no_answer_at_the_start_is_no_fresh_start(s3, proxy, copy, monkeypatch):
    monkeypatch.setattr(_bucket, "_RETRY_FOR", 0.1)
    with pytest.raises(FolderError, match=r"does not start without it.*bucket"):
        train(copy, mirror="s3://no-such-bucket/run")
    for fault in ("503", "cut"):
        proxy.fault = lambda request, fault=fault: fault
        with pytest.raises(FolderError, match="does not start without it"):
            train(copy, mirror=s3)
    assert not copy.exists()


def until_the_network_ends(folder, mirror):
    _bucket._RETRY_FOR = _background._PATIENCE = 0.1
    train(folder, mirror=mirror, stop_at=5)


@pytest.mark.slow
def test_a_stop_whose_upload_failed_says_so_in_its_status(s3, proxy, copy):
    proxy.fault = lambda request: "503" if "step-00000005" in request.path else None
    child = processes.start(until_the_network_ends, copy, s3)
    assert child.wait() == 1 and "The last upload failed" in child.output
    assert moved("show", copy)["mirror"]["behind"] > 0


@pytest.mark.slow
def test_a_kill_within_an_upload_in_parts(s3, proxy, bucket, tmp_path):
    prefix = s3.removeprefix(f"s3://{BUCKET}/")
    neighbour = bucket.create_multipart_upload(Bucket=BUCKET, Key=f"{prefix}/nested/checkpoints/x")

    def unfinished():
        uploads = bucket.list_multipart_uploads(Bucket=BUCKET, Prefix=prefix).get("Uploads", [])
        return {upload["UploadId"] for upload in uploads}

    def fault(request):
        if "step-00000004" in request.path and "partNumber=2" in request.path:
            child.signal(signal.SIGKILL)

    proxy.fault = fault
    child = processes.start(with_parts, tmp_path / "a", mirror=s3)
    assert child.wait() == -signal.SIGKILL and len(unfinished()) == 2
    assert moved("ls", s3)[0]["status"] == "killed"
    proxy.fault = lambda request: None
    weights = processes.start(with_parts, tmp_path / "b", mirror=s3).result
    torch.testing.assert_close(weights, heavy(tmp_path / "whole"), rtol=0, atol=0)
    assert unfinished() == {neighbour["UploadId"]}

    proxy.answered.clear()
    torch.testing.assert_close(sr.load_weights(s3), weights, rtol=0, atol=0)
    assert 12e6 < sum(request.size for request in proxy.answered) < 12.2e6
    proxy.answered.clear()
    assert moved("ls", s3)[0]["status"] == "finished"
    assert not [r for r in proxy.answered if r.path.endswith(("jsonl", "manifest.json", "tensors"))]
    assert moved("show", s3)["checkpoints"][-1]["bytes"] > 36e6
    assert not [r for r in proxy.answered if r.path.endswith("tensors")]


@pytest.mark.slow
def test_listings_come_in_pages(s3, bucket, monkeypatch):
    store, prefix, call = open_store(s3), s3.removeprefix(f"s3://{BUCKET}/"), _s3.S3Store._call
    small = {"list_objects_v2": {"MaxKeys": 2}, "list_multipart_uploads": {"MaxUploads": 2}}
    monkeypatch.setattr(
        _s3.S3Store, "_call", lambda s, m, *a, **k: call(s, m, *a, **k, **small.get(m, {}))
    )
    for name in "abcde":
        bucket.put_object(Bucket=BUCKET, Key=f"{prefix}/{name}", Body=b"")
        bucket.create_multipart_upload(Bucket=BUCKET, Key=f"{prefix}/{name}")
    assert list(store.files()) == list("abcde")
    store.clear_unfinished(lambda name: True)
    assert not bucket.list_multipart_uploads(Bucket=BUCKET, Prefix=prefix).get("Uploads")


@pytest.mark.slow
def test_a_login_in_the_address_is_used_and_never_kept(s3, tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-right-one")
    address = s3.replace("s3://", f"s3://{KEY}:{SECRET}@")
    train(tmp_path / "a", stop_at=4, mirror=address)
    train(tmp_path / "b", mirror=address)
    moved("pull", address, tmp_path / "copy")
    calls = [("ls", address, "--json"), ("show", address), ("show", f"{address}/nothing")]
    calls += [("export", address, tmp_path / "w", "--json"), ("show", tmp_path / "b")]
    said = [*(str(steadyrun(*call)) for call in calls), *capsys.readouterr(), caplog.text]
    assert s3 in said[0] and not [text for text in said if SECRET in text]
    assert not [name for name, data in tree(tmp_path).items() if SECRET.encode() in data]
