"""Gradient averaging for models that DDP does not wrap."""

from collections.abc import Iterator

import torch
from torch import nn

from steadyrun.dist._ranks import get_world_size, has_peers

_BUCKET_BYTES = 32 << 20  # bounds the extra memory, and is large enough to hide the latency


def average_gradients(model: nn.Module) -> None:
    """Replace each gradient by its mean over the ranks. Call it on all, after `backward()`.

    A rank that has no gradient for a parameter counts as zero. A parameter that has none on any
    rank keeps None, so that the optimizer still skips it. Sparse gradients are sent dense and
    come back sparse. In a lone process nothing changes.

    >>> model = nn.Linear(1, 1)
    >>> model(torch.tensor([3.0])).backward()
    >>> average_gradients(model)
    >>> model.weight.grad
    tensor([[3.]])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"average_gradients takes a torch.nn.Module, not {type(model).__name__}.")
    if not has_peers("dist.average_gradients()"):
        return
    sparse = {
        module.weight
        for module in model.modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    }
    with torch.no_grad():
        for bucket in _buckets(model):
            _average(bucket, sparse)


def _buckets(model: nn.Module) -> Iterator[list[nn.Parameter]]:
    """They depend on the model alone, not on its gradients, so all ranks form the same ones."""
    kinds: dict[tuple[torch.device, torch.dtype], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if hasattr(parameter, "device_mesh"):
            raise TypeError(
                f"The parameter {name!r} is a DTensor, whose gradient FSDP2 or tensor parallelism "
                "reduces already. Remove the call to average_gradients."
            )
        if parameter.requires_grad:
            kinds.setdefault((parameter.device, parameter.dtype), []).append(parameter)

    for parameters in kinds.values():
        bucket: list[nn.Parameter] = []
        size = 0
        for parameter in parameters:
            if bucket and size + parameter.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(parameter)
            size += parameter.nbytes
        yield bucket


def _average(bucket: list[nn.Parameter], sparse: set[torch.Tensor]) -> None:
    pieces = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in bucket]
    present = [p.grad is not None for p in bucket]
    # Who has a gradient travels in the same message, behind the values.
    flat = torch.cat([*(piece.reshape(-1) for piece in pieces), bucket[0].new_tensor(present)])
    flat /= get_world_size()  # before the sum, which could overflow in half precision
    torch.distributed.all_reduce(flat)

    *means, counts = flat.split([*(p.numel() for p in bucket), len(bucket)])
    if not all(present):
        present = (counts != 0).tolist()
    for parameter, piece, mean, used in zip(bucket, pieces, means, present, strict=True):
        if not used:
            continue
        piece.copy_(mean.view_as(piece))  # a dense gradient is its own piece
        if parameter.grad is None:
            parameter.grad = piece.to_sparse(1) if parameter in sparse else piece
        elif parameter.grad.is_sparse:
            parameter.grad = piece.to_sparse(parameter.grad.sparse_dim())
