"""Each of these fails when a private part of torch that steadyrun uses has changed."""

import copy
import inspect
import os
import pickletools
import zipfile

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler

import steadyrun as sr
from steadyrun import _torch_private
from steadyrun.checkpoint._foreign._pickle import unpickle
from steadyrun.checkpoint._strip import WRAPPERS
from tests.support import processes
from tests.support.bits import bits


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


def test_inner_schedulers():
    opt = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1)
    parts = [lr_scheduler.StepLR(opt, 1), lr_scheduler.ExponentialLR(opt, 0.5)]
    for outer in (lr_scheduler.SequentialLR(opt, parts, [1]), lr_scheduler.ChainedScheduler(parts)):
        assert _torch_private.inner_schedulers(outer) == parts


def test_the_keys_of_a_schedulers_state():
    opt = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1)
    parts = [
        lr_scheduler.LambdaLR(opt, lambda step: 0.5**step),
        lr_scheduler.CosineAnnealingWarmRestarts(opt, 9),
    ]
    opt.step()
    parts[0].step()
    state = parts[0].state_dict()
    keys = "last_epoch", "base_lrs", "_last_lr", "_step_count", "lr_lambdas"
    assert [state[key] for key in keys] == [1, [1], [0.5], 2, [None]]
    assert type(parts[1].state_dict()["T_cur"]) is int
    chained = lr_scheduler.ChainedScheduler(parts).state_dict()
    assert "last_epoch" not in chained and chained["_schedulers"][0] == state


def test_swalr_can_be_stored_and_loaded_without_its_function(tmp_path):
    opt = torch.optim.SGD(nn.Linear(1, 1).parameters())
    swa = torch.optim.swa_utils.SWALR(opt, 0.1, anneal_strategy="linear")
    chained = lr_scheduler.ChainedScheduler([swa])
    sr.checkpoint.save(tmp_path / "c", _torch_private.without_anneal_func(chained.state_dict()))
    chained.load_state_dict(sr.checkpoint.load(tmp_path / "c"))
    assert swa.anneal_func(0.25) == 0.25


class Ordered(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(size) for size in (1, 2, 3))

    def forward(self, order):
        """The gradients become ready in this order."""
        return sum(self.weights[index].sum() for index in reversed(order))


def watch_ddp():
    sr.dist.init()
    ddp, layouts = nn.parallel.DistributedDataParallel(Ordered()), []

    def note_layout(_, bucket):
        layouts.append([len(parameter) - 1 for parameter in bucket.parameters()])
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    ddp.register_comm_hook(None, note_layout)
    assert hasattr(ddp, "reducer") and ddp.require_backward_grad_sync
    with ddp.no_sync():
        assert not ddp.require_backward_grad_sync
    for order in ((1, 2, 0), (0, 2, 1), (2, 1, 0)):
        ddp(order).backward()
    assert ddp.require_forward_param_sync
    with torch.no_grad():
        ddp(order)
    assert not ddp.require_forward_param_sync
    return layouts


def test_ddps_flags_and_its_one_rebuild_of_the_buckets():
    assert processes.run_ranks(2, watch_ddp) == 2 * [[[0, 1, 2], [1, 2, 0], [1, 2, 0]]]


def test_the_names_that_wrappers_add():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

    wrapped = torch.compile(nn.ReLU(), backend="eager"), checkpoint_wrapper(nn.ReLU())
    added = {name for module in wrapped for name, _ in module.named_children()}
    assert added | {FSDP_WRAPPED_MODULE} == WRAPPERS


class WithExtraState(nn.Module):
    def get_extra_state(self):
        return 1


@pytest.mark.filterwarnings("ignore:.*quantiz")  # deprecated, but such files are about
def test_the_state_dict_keys_that_are_not_weights():
    assert list(WithExtraState().state_dict()) == ["_extra_state"]
    assert list(torch.optim.swa_utils.AveragedModel(nn.ReLU()).state_dict()) == ["n_averaged"]
    assert "_packed_params._packed_params" in torch.ao.nn.quantized.Linear(1, 1).state_dict()


def test_layers_with_versions_load_without_their_metadata():
    def layers():
        return nn.Sequential(nn.BatchNorm1d(2), nn.InstanceNorm1d(2, affine=True))

    trained, fresh = layers(), layers()
    trained(torch.randn(3, 2, 4))
    fresh.load_state_dict(dict(trained.state_dict()))
    assert bits(fresh.state_dict()) == bits(trained.state_dict())


@pytest.mark.parametrize(
    ("make", "function"),
    [
        (lambda: torch.ones(1), "_rebuild_tensor_v2"),
        (lambda: torch.ones(1, dtype=torch.uint16), "_rebuild_tensor_v3"),
        (lambda: nn.Parameter(torch.ones(1)), "_rebuild_parameter"),
        (lambda: torch.ones(1).to_sparse(), "_rebuild_sparse_tensor"),
        (lambda: nn.Buffer(torch.ones(1)), "_rebuild_from_type_v2"),
    ],
)
def test_the_functions_that_torch_save_names(tmp_path, make, function):
    torch.save(make(), tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt") as archive:
        codes = pickletools.genops(archive.read("a/data.pkl"))
    first = next(argument for code, argument, _ in codes if code.name == "GLOBAL")
    assert first in (f"torch._utils {function}", f"torch._tensor {function}")


def test_the_order_of_the_arguments_that_rebuild_a_tensor():
    names = list(inspect.signature(torch._utils._rebuild_tensor_v3).parameters)
    assert names[:4] == ["storage", "storage_offset", "size", "stride"] and names[6] == "dtype"
    assert list(inspect.signature(torch._utils._rebuild_tensor_v2).parameters)[:6] == names[:6]


def test_the_state_of_a_pickled_module():
    module = nn.Linear(1, 1, bias=False)
    module.child, module.cache = nn.ReLU(), nn.Buffer(torch.ones(1), persistent=False)
    state = module.__reduce_ex__(2)[2]
    keys = "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"
    assert [list(state[key]) for key in keys] == [
        ["weight", "bias"],
        ["cache"],
        ["child"],
        ["cache"],
    ]


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage is deprecated")
def test_the_metadata_of_a_distributed_checkpoint(tmp_path):
    import torch.distributed.checkpoint as dcp

    dcp.save({"model": {"weight": torch.ones(2)}}, checkpoint_id=tmp_path)
    with open(tmp_path / ".metadata", "rb") as stream:
        metadata = unpickle(stream, {}).state
    assert metadata["planner_data"] == {"model.weight": ("model", "weight")}
    entry = metadata["state_dict_metadata"]["model.weight"]
    assert entry.name.endswith(".TensorStorageMetadata") and entry.state["size"] == (2,)
    assert entry.state["chunks"][0].state == {"offsets": (0,), "sizes": (2,)}
    [(chunk, place)] = metadata["storage_data"].items()
    assert {"fqn", "offset"} <= set(chunk.state)
    assert {"relative_path", "offset", "length"} <= set(place.state)


UNPICKLED = []


class Request:
    def __reduce__(self):
        return note_request, ()


def note_request():
    UNPICKLED.append(None)
    return 0


def requests_unpickled_by_each_batch():
    options = {"num_workers": 1, "prefetch_factor": 8, "collate_fn": lambda _: len(UNPICKLED)}
    return list(DataLoader([0], None, sampler=[Request() for _ in range(20)], **options))


def test_a_worker_unpickles_each_request_just_before_it_serves_it():
    assert processes.start(requests_unpickled_by_each_batch).result == list(range(1, 21))


def test_a_distributed_sampler_can_be_made_to_give_the_order_of_all_ranks():
    first, second = (DistributedSampler(range(10), 2, rank) for rank in (0, 1))
    whole = copy.copy(second)
    whole.rank, whole.num_replicas, whole.num_samples, whole.total_size = 0, 1, 10, 10
    assert (list(whole)[0::2], list(whole)[1::2]) == (list(first), list(second))


def outlive_a_worker():
    batches = iter(DataLoader([0], num_workers=1, collate_fn=lambda _: os._exit(0)))
    [worker] = batches._workers
    os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
    return torch._C._error_if_any_worker_fails()


def test_a_worker_that_exits_with_0_raises_no_error_in_its_parent():
    assert processes.start(outlive_a_worker).result is None


def test_torchrun_says_when_it_serves_the_store():
    from torch.distributed.elastic.agent.server import local_elastic_agent

    assert "TORCHELASTIC_USE_AGENT_STORE" in inspect.getsource(local_elastic_agent)


def test_default_collate_has_a_table_of_types(monkeypatch):
    assert _torch_private.collates_as_usual()
    monkeypatch.setitem(torch.utils.data._utils.collate.default_collate_fn_map, tuple, print)
    assert not _torch_private.collates_as_usual()
