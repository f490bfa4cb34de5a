"""Every use of torch's private API. `tests/test_torch_private.py` fails when one changes.

Calls are below. These are names and habits that torch does not document, by who relies on them:

- `_tracking/` and `check`'s probe: a scheduler's state has `last_epoch`,
  `base_lrs`, `_last_lr` and `_step_count`, and may have `_schedulers`, `lr_lambdas` or `T_cur`.
- `_tracking/_ddp`: DDP has a `reducer` once built, `require_backward_grad_sync` and
  `require_forward_param_sync`, and rebuilds its buckets once, in the order of the gradients.
- `checkpoint/_strip`: wrappers add `_orig_mod`, `_checkpoint_wrapped_module` or
  `_fsdp_wrapped_module` to names.
- `checkpoint/`, `_tracking/_modules`: state dicts have `_extra_state`, `_packed_params` and
  `n_averaged`, and load without their `_metadata`, which is not stored.
- `checkpoint/_foreign/`: the layout of what `torch.save` and `torch.distributed.checkpoint` write,
  with the `_rebuild_*` functions that they name, and a pickled module's `_parameters`, `_buffers`,
  `_modules` and `_non_persistent_buffers_set`.
- `data/_fetch`: a loader's worker unpickles each request just before it serves it.
- `data/_order`: a `DistributedSampler` draws from its `rank`, `num_replicas`, `num_samples` and
  `total_size` as they are then.
- `_data/_stream`: a loader keeps its persistent workers in `_iterator`.
- `data/_workers`: a worker that exits with status 0 raises no error in its parent.
- `_session/_stages`: a stage runs its trial pass in `_prepare_forward_infra`, and every
  other in `forward_one_chunk`.
- `_tracking/_zero`: a ZeroRedundancyOptimizer steps its own parameters with `optim`.
- `_microbatches/`: FSDP2's groups gather in `unshard` and have `reduce_grads`, and their
  `fsdp_params` a `device` and an `fsdp_placement`.
- `dist/_rendezvous`: torchrun sets `TORCHELASTIC_USE_AGENT_STORE` when it serves `MASTER_PORT`.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


def note_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Or a scheduler whose first step comes right after a resume warns that it is too early."""
    vars(optimizer)["_opt_called"] = True


def shard_offset(sharded: Any) -> list[int]:
    """Where this rank's part of a DTensor begins within the whole."""
    (chunk,) = sharded.__create_chunk_list__()
    return list(chunk.offsets) or [0] * sharded.ndim


def split_factor(placement: object) -> int | None:
    """Into how many blocks a strided shard cuts a dimension first. None for other placements."""
    from torch.distributed.tensor.placement_types import _StridedShard

    return int(placement.split_factor) if type(placement) is _StridedShard else None


def is_under_fsdp(module: torch.nn.Module) -> bool:
    """Whether `fully_shard` was applied to it, or to a module around it."""
    return "_is_fsdp_managed_module" in vars(module)


def own_parameters(module: torch.nn.Module) -> list[Any]:
    """Without those of its children. It may be half built, as when its `__init__` has raised."""
    return list(vars(module).get("_parameters", {}).values())


def pipeline_stage_types() -> tuple[type, ...]:
    stages = sys.modules.get("torch.distributed.pipelining.stage")
    return () if stages is None else (stages._PipelineStageBase,)


def fsdp_groups(module: Any) -> list[Any]:
    """The groups of parameters that `fully_shard(module)` made, if it was called."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def fsdp_meshes(module: torch.nn.Module) -> dict[torch.Tensor, Any]:
    """Those groups' parameters, each with the mesh over which its gradient is averaged."""
    return {p.sharded_param: g.mesh_info.mesh for g in fsdp_groups(module) for p in g.fsdp_params}


def gathered_parameter(record: object) -> torch.Tensor | None:
    """What a module computes with, for one of a group's `fsdp_params`."""
    return getattr(record, "_unsharded_param", None)


def take_gathered_gradient(record: Any) -> torch.Tensor | None:
    """Its gradient, which FSDP2 leaves unreduced while the group's `reduce_grads` is off."""
    gradient: torch.Tensor | None = record.unsharded_accumulated_grad  # if it has another dtype
    record.unsharded_accumulated_grad = None
    if (parameter := gathered_parameter(record)) is not None and parameter.grad is not None:
        gradient = parameter.grad if gradient is None else gradient + parameter.grad
        parameter.grad = None
    return gradient


def has_comm_hook(ddp: Any) -> bool:
    return bool(ddp._comm_hooks or ddp._get_ddp_logging_data().get("comm_hook"))


def process_groups(but: str) -> list[Any]:
    """Those of this rank, oldest first, without those that have this description."""
    groups = torch.distributed.distributed_c10d._world.pg_map
    return [group for group in groups if group.group_desc != but]


def collectives_begun(group: Any) -> int:
    """By this rank."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # MPI does not count
        return 0


@contextmanager
def dtensor_handlers(handlers: dict[Any, Callable[..., Any]]) -> Iterator[None]:
    """Compute these operators on DTensors otherwise, in the way of torch's `loss_parallel`."""
    from torch.distributed.tensor import DTensor

    table = DTensor._op_dispatcher._custom_op_handlers
    before = {op: table[op] for op in handlers if op in table}
    table.update(handlers)
    try:
        yield
    finally:
        for op in handlers:
            table.pop(op, None)
        table.update(before)


def foreach_norm_op() -> Any:
    return torch.ops.aten._foreach_norm.Scalar


def sparse_parts(tensor: Any) -> tuple[Any, Any]:
    """A sparse tensor's indices and values. The public way coalesces, which reorders later sums."""
    return tensor._indices(), tensor._values()


def foreach_lerp(tensors: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    """`tensor.lerp_(end, weight)` for each pair, in a few fused kernels."""
    torch._foreach_lerp_(tensors, ends, weight)


def foreach_copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """`target.copy_(source)` for each pair, in a few fused kernels. It converts the dtype."""
    torch._foreach_copy_(targets, sources)


def compiled_graphs() -> int:
    """How many graphs `torch.compile` has made in this process."""
    utils = sys.modules.get("torch._dynamo.utils")  # slow to import, and there once it has
    return 0 if utils is None else int(utils.counters["stats"]["unique_graphs"])


def version(tensor: torch.Tensor) -> int:
    """A count that rises with each change in place."""
    return tensor._version


def versions(tensors: list[torch.Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """Those that hold the values of a sparse or quantized tensor, or of a wrapper subclass."""
    if hasattr(tensor, "__tensor_flatten__"):
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for part in parts if torch.is_tensor(part)]
    if tensor.layout != torch.strided:
        return list(sparse_parts(tensor.detach().to_sparse()))
    return [tensor.dequantize()] if tensor.is_quantized else []


def non_persistent_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """The module's own buffers that `state_dict()` leaves out."""
    names = getattr(module, "_non_persistent_buffers_set", ())
    return {name: module._buffers[name] for name in sorted(names) if name in module._buffers}


def hook_count(module: torch.nn.Module) -> int:
    return len(module._forward_hooks) + len(module._forward_pre_hooks) + len(module._backward_hooks)


def disown_seed() -> None:
    """Make `torch.initial_seed()` look as it does unseeded. The numbers to come stay the same."""
    state = torch.get_rng_state()
    state[:8].view(torch.int64).bitwise_or_(1 << 62)  # the generator uses only the low 32 bits
    torch.set_rng_state(state)


def collates_as_usual() -> bool:
    """Whether nobody has taught `default_collate` another way with tensors or tuples."""
    from torch.utils.data._utils import collate

    ways = collate.default_collate_fn_map
    has_tuples = any(issubclass(tuple, kind) for kind in ways)
    return ways.get(torch.Tensor) is collate.collate_tensor_fn and not has_tuples


def inner_schedulers(scheduler: object) -> list[Any]:
    """Those of a SequentialLR or a ChainedScheduler."""
    return list(getattr(scheduler, "_schedulers", ()))


def without_anneal_func(state: object) -> Any:
    """A scheduler's state, less the function that torch 2.9's SWALR puts there and can rebuild."""
    if type(state) is not dict:
        return state
    kept = dict(state)
    if callable(kept.get("anneal_func")):
        del kept["anneal_func"]
    if "_schedulers" in kept:
        kept["_schedulers"] = list(map(without_anneal_func, kept["_schedulers"]))
    return kept
