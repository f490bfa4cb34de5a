"""What a checkpoint may hold beside the state at the end of its step."""

import errno
import os

import pytest
import torch

import steadyrun as sr
from steadyrun._format import AFTER, SCORED, read_manifest, verify_checkpoint
from steadyrun._tensors import History, Staging, take_snapshot
from steadyrun.checkpoint import Reader, commit
from steadyrun.dist import Team
from steadyrun.errors import SaveError, StateError
from tests.support.bits import contents
from tests.support.processes import run_ranks


def write(folder, values, team=None, **options):
    state = {name: [value, torch.tensor(value)] for name, value in values.items()}
    commit(folder, take_snapshot(state), None, team or Team(), History(), **options)


def seen(manifest, rank=0):
    state = Reader(manifest, rank).read()
    assert all(number == tensor for number, tensor in state.values())
    return {name: number for name, (number, _) in state.items()}


def test_each_layer_is_laid_over_the_plain_names(tmp_path):
    write(tmp_path, {"model": 1, "opt": 2, SCORED + "model": 3})
    before = contents(tmp_path)
    write(tmp_path, {AFTER + "model": 4, AFTER + "gone": 5}, onto=True)
    write(tmp_path, {AFTER + "model": 6, AFTER + "new": 7}, onto=True)
    manifest = read_manifest(tmp_path)
    assert seen(manifest.as_trained()) == {"model": 1, "opt": 2}
    assert seen(manifest.as_scored()) == {"model": 3, "opt": 2}
    assert seen(manifest.as_final()) == {"model": 6, "opt": 2, "new": 7}
    assert sr.checkpoint.load(tmp_path) == Reader(manifest.as_final()).read()
    first, now = "gen0-rank0-000.safetensors", contents(tmp_path)
    assert sorted(now) == [first, "gen2-rank0-000.safetensors", "manifest.json"]
    assert now[first] == before[first]


def test_a_failed_layer_leaves_the_one_before(tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write(tmp_path, {"model": 1})
    write(tmp_path, {AFTER + "model": 2}, onto=True)
    before = contents(tmp_path)
    monkeypatch.setattr(os, "replace", full)
    with pytest.raises(SaveError):
        write(tmp_path, {AFTER + "model": 3}, onto=True)
    assert contents(tmp_path) == before


def on_two_ranks(root):
    sr.dist.init()
    team = Team.form()
    write(root / "a", {"model": team.rank, "opt": 10 + team.rank}, team)
    write(root / "b", {AFTER + "model": 20 + team.rank}, team, onto=True)

    def check(leaves):
        if leaves[0].tensor:
            raise StateError(f"{leaves[0].places} is not zero")

    with pytest.raises(StateError, match=r"\('model', 1\)"):
        write(root / "c", {"model": team.rank}, team, check=check)


def test_layers_from_other_process_counts_and_a_check_that_fails_on_one_rank(tmp_path):
    write(tmp_path / "b", {"model": 1})
    run_ranks(2, on_two_ranks, tmp_path)
    write(tmp_path / "a", {AFTER + "model": 5}, onto=True)
    fewer, more = read_manifest(tmp_path / "a"), read_manifest(tmp_path / "b")
    assert seen(fewer.as_trained(), 1) == {"model": 1, "opt": 11}
    assert seen(fewer.as_final(), 1) == {"model": 5, "opt": 11}
    assert [seen(more.as_final(), rank) for rank in (0, 1)] == [{"model": 20}, {"model": 21}]
    assert seen(more.as_trained(), 1) == {"model": 1}
    verify_checkpoint(fewer)
    assert not (tmp_path / "c").exists()


def test_a_snapshot_that_is_staged_again_keeps_its_values():
    weight = torch.zeros(3)
    snapshot = take_snapshot({"a": weight, "b": {"tied": weight}})
    assert Staging().stage(snapshot)
    weight += 1
    assert Staging(ranks_on_host=2**60).stage(snapshot)  # which would have no room
    (leaf,) = snapshot.leaves
    assert not leaf.tensor.any() and leaf.places == [("a",), ("b", "tied")]
