"""Ranks whose models are not copies of each other resume exactly, or are refused before step 1."""

import contextlib

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils.data import DataLoader

import steadyrun as sr
from steadyrun.errors import StateError, UsageError
from tests.ranks.jobs import local_bits
from tests.run.training import Crash
from tests.support.processes import run_ranks


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 10), nn.Tanh(), nn.Linear(10, 4))


def split(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def refused(folder, error, match, **objects):
    with pytest.raises(error, match=match), sr.Run(folder) as run:
        run.track(**objects)
        for _ in run.steps(steps=1):
            pytest.fail("a step began")


def assert_resumes(folder, build):
    """Training changes one element on the last rank alone."""

    def train(folder, crash_at=None):
        with contextlib.suppress(Crash), sr.Run(folder, save_every=2) as run:
            run.track(model=(model := build()))
            for step in run.steps(steps=3):
                if step == crash_at:
                    raise Crash
                weight = next(model.parameters()).detach()
                if sr.dist.get_rank() == sr.dist.get_world_size() - 1:
                    (weight.to_local() if isinstance(weight, DTensor) else weight)[1, 1] += step
        return local_bits(model.state_dict())

    train(folder / "resumed", 3)
    torch.distributed.barrier()
    assert train(folder / "resumed") == train(folder / "straight")


def on_two_ranks(root):
    from torch.distributed.pipelining import PipelineStage

    sr.dist.init()
    rank, mesh = sr.dist.get_rank(), init_device_mesh("cpu", (2,))
    assert_resumes(root / "table", lambda: nn.Embedding(1000, 32))
    (file,) = (root / "table/straight").glob("checkpoints/*3/*rank1*")
    assert file.stat().st_size > 1000 * 32 * 4

    whole, model, rows = mlp(), split(mlp(), mesh), DataLoader(torch.randn(9, 4), 2)
    torch.testing.assert_close(sr.predict(lambda x: model(x) + 0, rows), whole(rows.dataset))
    refused(root / "a", UsageError, "model.0.weight is under tensor parallelism", model=model)
    opt = torch.optim.SGD(model.parameters())
    refused(root / "b", UsageError, "under tensor parallelism", opt=opt)

    stage = PipelineStage(mlp(), rank, 2, torch.device("cpu"))
    refused(root / "c", UsageError, "under pipeline parallelism", model=stage.submod)
    own = nn.ModuleDict({f"layer{rank}": mlp()})
    refused(root / "d", UsageError, "ranks 0 and 1 has model.layer0.* sr.per_rank", model=own)
    with sr.Run(root / "e") as run:  # beside all those models, which it does not train
        run.track(own=sr.per_rank(own), part=fully_shard(mlp(), mesh=mesh)[0])
        assert list(run.steps(steps=1)) == [1]

    fused = distribute_tensor(torch.arange(12.0), mesh, [_StridedShard(0, split_factor=3)])
    refused(root / "f", StateError, r"qkv is placed as _StridedShard", qkv=fused)
    sums = DTensor.from_local(torch.ones(2), mesh, [Partial()])
    refused(root / "g", StateError, "sums is placed as Partial", sums=sums)
    sr.checkpoint.save(root / f"h{rank}", {"qkv": torch.arange(12.0)})
    target = nn.ParameterDict({"qkv": nn.Parameter(fused * 0)})
    sr.load_weights(root / f"h{rank}", target)
    assert torch.equal(target["qkv"].to_local(), fused.to_local())


def test_on_two_ranks(tmp_path):
    run_ranks(2, on_two_ranks, tmp_path)


def on_a_square_mesh(root):
    sr.dist.init()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    assert_resumes(root / "hsdp", lambda: fully_shard(mlp(), mesh=mesh))
    assert_resumes(root / "in each node", lambda: fully_shard(mlp(), mesh=mesh["inner"]))
    model = fully_shard(split(mlp(), mesh["inner"]), mesh=mesh["outer"])
    refused(root / "run", UsageError, "under tensor parallelism", model=model)
    sr.checkpoint.save(root / "saved", model.state_dict())
    torch.testing.assert_close(sr.checkpoint.load(root / "saved"), mlp().state_dict())


@pytest.mark.slow
def test_on_a_square_mesh(tmp_path):
    run_ranks(4, on_a_square_mesh, tmp_path)
