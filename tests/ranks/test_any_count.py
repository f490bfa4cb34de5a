"""With `microbatches=`, the process count does not show in the bits."""

import contextlib
import math
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import steadyrun as sr
from steadyrun._format import read_manifest
from steadyrun._microbatches import _sum
from steadyrun.errors import ChangeError, UsageError
from tests.run.training import Crash
from tests.support.bits import bits
from tests.support.processes import run_ranks

MICROBATCHES, STEPS = 4, 6  # 26 samples make 9 batches, so an epoch's third step has one


class Augmented(Dataset):
    def __len__(self):
        return 26

    def __getitem__(self, index):
        return torch.arange(5.0).mul(index).sin() + 0.1 * torch.randn(5), index


class Streamed(IterableDataset):
    def __iter__(self):
        return map(Augmented().__getitem__, torch.randperm(26).tolist())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 37), nn.BatchNorm1d(37), nn.Tanh(), nn.Dropout(0.3))
        self.head = nn.Linear(37, 1)
        self.sometimes, self.never = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(2))

    def forward(self, x, is_rare=False):
        out = self.head(self.body(x))
        return out * self.sometimes if is_rare else out + 0


def plain(model):
    return model


def ddp(model):
    return DistributedDataParallel(model)


def fsdp(model, **options):
    mesh = init_device_mesh("cpu", (sr.dist.get_world_size(),))
    fully_shard(model.body, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def train(folder, wrap=plain, stop=None, data=Augmented, workers=0, is_nested=False, cast=False):
    options = {"seed": 1, "save_every": stop or 99, "best": "min:error"}
    with contextlib.suppress(Crash), sr.Run(folder, **options) as run:
        model = wrap(Net())
        opt, scaler = torch.optim.AdamW(model.parameters(), 0.01), torch.amp.GradScaler("cpu")
        run.track(model=model, opt=opt, scaler=scaler)
        loader = DataLoader(data(), 3, shuffle=data is Augmented or None, num_workers=workers)

        def step(batches):
            if stop and run.step > stop:
                raise Crash
            tokens = [int(index.sum()) for _, index in batches]
            for (x, index), scale in sr.accumulate(batches, model, weights=tokens):
                with torch.autocast("cpu", torch.bfloat16, enabled=cast):
                    loss = (model(x, is_rare=7 in index).float() - x[:, :1]).square().mean()
                scaler.scale(loss * scale).backward()
                run.log(loss=loss)
            scaler.unscale_(opt)
            run.log(norm=sr.optim.clip_grad_norm_(model, 0.5), drawn=torch.rand(()))
            scaler.step(opt)
            scaler.update()
            opt.zero_grad()

        def validate():
            model.eval()
            errors = sr.predict(lambda batch: model(batch[0]).abs(), DataLoader(Augmented(), 9))
            run.log(error=errors.double().mean() + torch.rand(()))
            model.train()

        for _ in run.epochs(2) if is_nested else [0]:
            for batches in run.steps(loader, epochs=2 - is_nested, microbatches=MICROBATCHES):
                step(batches)
                if run.epoch_end and not is_nested:
                    validate()
            if is_nested:
                validate()
    if sr.dist.is_initialized():
        torch.distributed.barrier()


def in_phases(folder, wrap=plain, stop=None):
    """The head and then all, with torch's own clipping and a sum over a gradient's shards."""
    with contextlib.suppress(Crash), sr.Run(folder, seed=1, save_every=stop or 99) as run:
        model = wrap(Net())
        run.track(model=model)
        for count, part in ((MICROBATCHES, model.head), (5, model)):
            opt = torch.optim.AdamW(part.parameters(), 0.01 + torch.rand(()).item() / 100)
            run.track(opt=opt)
            loader = DataLoader(Augmented(), 2, shuffle=True)
            for batches in run.steps(loader, steps=STEPS // 2, microbatches=count):
                if stop and run.step > stop:
                    raise Crash
                for (x, _), scale in sr.accumulate(batches, model):
                    (model(x).square().mean() * scale).backward()
                run.log(norm=nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=count == 5))
                run.log(total=model.head.weight.grad.sum())
                opt.step()
                model.zero_grad()
    if sr.dist.is_initialized():
        torch.distributed.barrier()


def outcome(folder):
    state = sr.checkpoint.load(sr.checkpoint.find(folder))
    best = read_manifest(sr.checkpoint.find(folder)).run.best
    return bits({name: state[name] for name in ("model", "opt")}), sr.read_metrics(folder), best


def mixed(model):
    del model.body[1]  # on CPUs, BatchNorm takes no bf16 weights beside float32 buffers
    return fsdp(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


CASES = {
    "plain": partial(train, workers=1, is_nested=True, cast=True),
    "ddp": partial(train, wrap=ddp, data=Streamed),
    "fsdp": partial(train, wrap=fsdp),
    "phases": partial(in_phases, wrap=fsdp),
}


def go_on(root, stop):
    sr.dist.init()
    _sum._LEAST_BYTES = 512  # so that tensors span buckets, as large ones do
    for name, case in CASES.items():
        case(root / name, stop=stop)


@pytest.mark.parametrize(
    "stops",  # by process count; an epoch's third step has one batch
    [{2: 2, 3: None}, pytest.param({4: 1, 3: 3, 1: 4, 2: None}, marks=pytest.mark.slow)],
)
def test_resumes_on_other_counts_give_the_bits_of_one_plain_process(stops, tmp_path):
    for ranks, stop in stops.items():
        env = {"OMP_NUM_THREADS": 2 if ranks == 3 else 1, "TORCHELASTIC_RUN_ID": "test"}
        run_ranks(ranks, go_on, tmp_path, stop, env=env)
    for name, case in CASES.items():
        case(tmp_path / f"{name} alone", wrap=plain, **{"workers": 0} if name == "plain" else {})
        assert outcome(tmp_path / name) == outcome(tmp_path / f"{name} alone"), name
        assert len(sr.read_metrics(tmp_path / name)) == STEPS


def test_a_step_is_that_of_one_large_batch(tmp_path):
    rows, model, whole = torch.randn(7, 2), nn.Linear(2, 3), nn.Linear(2, 3)
    whole.load_state_dict(model.state_dict())
    model.unused = nn.Parameter(torch.ones(1))
    with sr.Run(tmp_path) as run:
        for batches in run.steps(DataLoader(rows, 3), microbatches=4):
            for passes in (1, 2):
                for x, scale in sr.accumulate(batches, model, weights=map(len, batches)):
                    (model(x).square().mean() * scale).backward()
                whole(rows).square().mean().backward()
                assert_close(model.weight.grad, whole.weight.grad, msg=f"pass {passes}")
    assert model.unused.grad is None
    assert [scale for _, scale in sr.accumulate([1, 2])] == [0.5, 0.5]  # as without a run


def test_each_microbatch_has_its_own_numbers_and_the_steps_buffers(tmp_path):
    norm, drawn = nn.BatchNorm1d(1, momentum=0.5), set()
    with sr.Run(tmp_path) as run:
        run.track(norm=norm)
        for batches in run.steps(DataLoader(torch.arange(8.0).view(8, 1), 2), microbatches=2):
            for x, _ in sr.accumulate(batches):
                norm(x)
                drawn.add(torch.rand(()).item())
    assert (len(drawn), norm.running_mean.item()) == (4, (0.5 / 2 + 4.5) / 2)


def usual(batches, model, inside=lambda: None):
    for x, _ in sr.accumulate(batches, model):
        model(x).sum().backward()
        inside()


def refused(folder, match, model, body=usual, loader=None, microbatches=2, **others):
    loader = DataLoader(torch.randn(8, 2), 2) if loader is None else loader
    with pytest.raises(UsageError, match=match), sr.Run(folder, save_every=1) as run:
        run.track(model=model, **others)
        for batches in run.steps(loader, microbatches=microbatches):
            (partial(body, run) if body is log_the_last else body)(batches, model)
    assert not list(folder.glob("checkpoints/*"))
    assert not any(file.stat().st_size for file in folder.glob("metrics.jsonl"))


def log_the_last(run, batches, model):
    usual(batches, model)
    run.log(loss=batches[-1].sum())


def test_what_would_depend_on_the_count_is_refused_on_one_process_too(tmp_path):
    model, generator, rows = nn.Linear(2, 1), torch.Generator(), torch.ones(4, 2)
    opt = torch.optim.SGD(model.parameters())
    refused(tmp_path / "a", "SyncBatchNorm", nn.SyncBatchNorm(2))
    refused(tmp_path / "b", "sparse=False", nn.Embedding(2, 2, sparse=True))
    refused(tmp_path / "k", "max_norm changes", nn.Embedding(2, 2, max_norm=1), pytest.fail)
    refused(tmp_path / "c", "changed inside the loop", model, partial(usual, inside=opt.step))
    draw = partial(usual, inside=lambda: torch.rand(1, generator=generator))
    refused(tmp_path / "d", "draws from noise", model, draw, noise=generator)
    seen = []
    count = partial(usual, inside=lambda: seen.append(1))
    refused(tmp_path / "l", "each rank changes seen", model, count, seen=seen)
    refused(tmp_path / "e", "left early", model, lambda *args: next(sr.accumulate(*args)))
    refused(tmp_path / "f", "trained without it", model, lambda *_: nn.init.ones_(model.bias))
    refused(tmp_path / "g", "got 1 batches", model, lambda batches, _: sr.accumulate(batches[:1]))
    loader = DataLoader(rows, sampler=DistributedSampler(rows, 1, 0))
    refused(tmp_path / "h", "Leave out the DistributedSampler", model, loader=loader)
    refused(tmp_path / "j", "its own replay", model, replay=sr.per_rank([]))
    with sr.Run(tmp_path / "c") as run:  # the repair is no change to a stored run
        assert len(list(run.steps([1, 2], accumulate=2))) == 1
    with sr.Run(tmp_path / "i") as run:
        with pytest.raises(ValueError, match="Leave out accumulate="):
            run.steps([1, 2], accumulate=2, microbatches=2)
        list(run.steps([1, 2], microbatches=2))
    with pytest.raises(ChangeError, match=r"run\.microbatches"), sr.Run(tmp_path / "i") as run:
        run.steps([1, 2], microbatches=1)


class ByRank(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(16.0).view(8, 2)[sr.dist.get_rank() :: 2])


def refusals_on_two_ranks(root):
    sr.dist.init()
    torch.manual_seed(0)
    model, mesh = nn.Linear(2, 1), init_device_mesh("cpu", (2,))
    refused(root / "a", "Start at most 1", model, microbatches=1)
    refused(root / "b", "whole stream", model, loader=DataLoader(ByRank(), 2))
    joined = partial(usual, inside=lambda: torch.distributed.all_reduce(torch.ones(1)))
    refused(root / "c", "exchanged values inside", model, joined)
    refused(root / "d", "'loss' is logged outside", model, log_the_last)
    (hooked := DistributedDataParallel(model)).register_comm_hook(None, allreduce_hook)
    refused(root / "e", "communication hook", hooked)
    nn.init.constant_((own := nn.Linear(2, 1)).bias, sr.dist.get_rank())
    refused(root / "f", "models differ", own)
    sharded = fully_shard(nn.Linear(2, 1), mesh=mesh)
    refused(root / "g", "cut otherwise", sharded, opt=torch.optim.Adafactor(sharded.parameters()))
    refused(root / "h", "exchanged values inside", sharded, joined)
    pair = partial(torch.distributed.all_reduce, torch.ones(1), group=torch.distributed.new_group())
    refused(root / "i", "exchanged values inside", sharded, partial(usual, inside=pair))
    decayed = partial(usual, inside=lambda: sharded.weight.to_local().sum().backward())
    refused(root / "j", "shard directly", sharded, decayed)
    with pytest.raises(UsageError, match="'late' is logged outside"), sr.Run(root / "k") as run:
        for batches in run.steps(list(torch.arange(8.0)), microbatches=2):
            run.log(**{"late": batches[0]} if run.step == 3 else {})


class Memory(TorchDispatchMode):
    """The most bytes at any time in the tensors that are made under it."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        is_new = isinstance(result, torch.Tensor) and op._schema.returns[0].alias_info is None
        if is_new and id(storage := result.untyped_storage()) not in self.live:
            self.live[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.live.pop, id(storage))
            self.peak = max(self.peak, sum(list(self.live.values())))
        return result


def peak_in_gradients(folder):
    with sr.Run(folder) as run:
        run.track(model=(model := nn.Linear(2, 2**18, bias=False)))
        for batches in run.steps(list(torch.ones(6, 1, 2)), microbatches=6):
            with Memory() as memory:
                for x, _ in sr.accumulate(batches):
                    model.weight.grad = x.expand(2**18, 2).clone()
    return memory.peak / model.weight.nbytes


def precisions_and_placements(root):
    """FSDP2's own arithmetic, which a plain process does not have."""
    sr.dist.init()
    assert 1.5 <= peak_in_gradients(root / "memory") < 2.001  # one is the micro-batch's own
    train(root / "mixed", mixed)
    with sr.Run(root / "columns", seed=0) as run:
        model, mesh = nn.Linear(4, 3), init_device_mesh("cpu", (sr.dist.get_world_size(),))
        fully_shard(model, mesh=mesh, shard_placement_fn=lambda p: Shard(p.ndim - 1))
        for batches in run.steps(DataLoader(torch.randn(6, 4), 2), microbatches=3):
            usual(batches, model)
    with sr.Run(root / "finish", best="max:seen") as run:
        for batches in run.steps(range(20), microbatches=2):
            for number, _ in sr.accumulate(batches):
                if number in (1, 3):  # on the last rank alone
                    run.log(seen=number)
                if number == 3:
                    run.finish()
    assert (run.step, sr.checkpoint.find(run.dir, "best").name) == (2, "step-00000002")
    return bits([parameter.grad.full_tensor() for parameter in model.parameters()])


def on_two_ranks(root):
    refusals_on_two_ranks(root)
    return precisions_and_placements(root)


@pytest.mark.slow
def test_refusals_and_mixed_precision_on_ranks(tmp_path):
    gradients, _ = run_ranks(2, on_two_ranks, tmp_path / "two")
    alone = {"TORCHELASTIC_RUN_ID": "test"}  # so that one process makes a group too
    assert run_ranks(1, precisions_and_placements, tmp_path / "one", env=alone) == [gradients]
    assert outcome(tmp_path / "two/mixed") == outcome(tmp_path / "one/mixed")


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_the_clipped_norm_is_right_and_does_not_depend_on_the_cut(size):
    values = torch.randn(2**18 + 77, generator=torch.Generator().manual_seed(0)) * size
    norms = []
    for parts in ([values], values.flip(0).split(100_003)):
        parameters = [torch.empty_like(part) for part in parts]
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.grad = part.clone()
        norms.append(sr.optim.clip_grad_norm_(parameters, 2.0).item())
    expected = values.double().norm().item()
    assert norms[0] == norms[1] == pytest.approx(expected, rel=1e-7, abs=0)
    clipped = torch.cat([parameter.grad for parameter in parameters]).double().norm().item()
    assert clipped == pytest.approx(min(expected, 2.0), rel=1e-6, abs=0)
    for bad in (math.inf, math.nan):
        parameters[1].grad[5] = bad
        assert_close(sr.optim.clip_grad_norm_(parameters, 1), torch.tensor(bad), equal_nan=True)
        for parameter in parameters:
            parameter.grad.zero_()
