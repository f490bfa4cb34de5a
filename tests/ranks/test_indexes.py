"""Shards are listed in an index for each rank, and not in the manifest."""

import shutil

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import steadyrun as sr
from steadyrun._format import _contents, read_manifest, verify_checkpoint
from steadyrun.errors import DamagedCheckpointError, StateError
from tests.remote.faults import pull
from tests.support.bits import flip_bit
from tests.support.processes import run_ranks


def count_up(folder, steps, after=0, **options):
    """Returns the step that it went on from."""
    with sr.Run(folder, save_every=1, **options) as run:
        model = torch.nn.Linear(4, 5, bias=False).requires_grad_(False)
        model.weight.copy_(torch.arange(20.0).view(5, 4))
        if sr.dist.is_initialized():
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        run.track(model=model)
        loop = run.steps(steps=steps)
        first = run.step
        for _ in loop:
            model.weight += 1
        if after:
            model.weight += after
            run.request_save()
    return first


def on_two_ranks(root):
    sr.dist.init()
    rank, read, read_index = sr.dist.get_rank(), [], _contents.read_index
    _contents.read_index = lambda *args: read.append(args[1]) or read_index(*args)
    count_up(root / "run", 2)
    assert (count_up(root / "run", 3), read) == (2, [f"gen0-rank{rank}.shards.json"])
    if rank == 0:
        flip_bit(root / "run/checkpoints/step-00000003/gen0-rank1.shards.json")
    assert count_up(root / "run", 3, after=10) == 2
    assert count_up(root / "run", 3, after=100) == 3

    mesh, whole = init_device_mesh("cpu", (2,)), {"shape": (6,), "stride": (1,)}
    with pytest.raises(StateError, match="shards of short that the ranks hold do not add up"):
        short = DTensor.from_local(torch.ones(2), mesh, [Shard(0)], **whole)
        sr.checkpoint.save(root / "short", {"short": short})


def test_a_rank_reads_its_own_index_and_every_tool_reads_all(tmp_path):
    def added(source):
        return (sr.load_weights(source)["weight"] - torch.arange(20.0).view(5, 4)).unique().item()

    run_ranks(2, on_two_ranks, tmp_path)
    last = sr.checkpoint.find(run := tmp_path / "run")
    root = read_manifest(last, shards=False)
    assert root.tensors["model/weight"].pieces == []
    assert {path.name for path in last.iterdir()} == {"manifest.json", *root.files}
    assert {name[:4] for name in root.files} == {"gen0", "gen2"}  # the first late save is gone

    pull(run, back := tmp_path / "back")
    assert (added(run), added(back)) == (103, 103)
    assert (count_up(tmp_path / "fork", 4, fork_from=back), added(tmp_path / "fork")) == (3, 4)

    lost = shutil.copytree(last, tmp_path / "lost")
    (lost / "gen0-rank1.shards.json").unlink()
    with pytest.raises(DamagedCheckpointError, match=r"gen0-rank1\.shards\.json is missing"):
        verify_checkpoint(read_manifest(lost))
