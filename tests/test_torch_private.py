"""Each of these fails when a private part of torch that steadyrun uses has changed."""

import torch

from steadyrun import _torch_private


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
