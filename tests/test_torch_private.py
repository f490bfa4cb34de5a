"""Each of these fails when a private part of torch that steadyrun uses has changed."""

import torch

import steadyrun as sr
from steadyrun import _torch_private
from tests.support import processes


def test_foreach_lerp_moves_each_tensor_in_place():
    tensors = [torch.zeros(2), torch.ones(())]
    _torch_private.foreach_lerp(tensors, [torch.full((2,), 4.0), torch.tensor(5.0)], 0.25)
    assert [tensor.tolist() for tensor in tensors] == [[1, 1], 2]


def test_foreach_copy_converts_the_dtype():
    targets = [torch.zeros(2)]
    _torch_private.foreach_copy(targets, [torch.tensor([1.5, 2], dtype=torch.bfloat16)])
    assert targets[0].tolist() == [1.5, 2]


def test_compiled_graphs_counts_a_compilation():
    before = _torch_private.compiled_graphs()
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert _torch_private.compiled_graphs() == before + 1


def test_sparse_parts_does_not_coalesce():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    indices, values = _torch_private.sparse_parts(tensor)
    assert (indices.tolist(), values.tolist()) == ([[1, 1]], [2, 3])


def offset_of_my_rows():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    sr.dist.init()
    sharded = distribute_tensor(torch.ones(5, 2), init_device_mesh("cpu", (2,)), [Shard(0)])
    return _torch_private.shard_offset(sharded)


def test_shard_offset_of_uneven_shards():
    assert processes.run_ranks(2, offset_of_my_rows) == [[0, 0], [3, 0]]


def test_version_rises_with_a_change_in_place():
    tensor = torch.ones(1)
    before = _torch_private.version(tensor)
    assert _torch_private.version(tensor.zero_()) > before
