"""What would make the bits depend on the process count after all."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from steadyrun import _torch_private
from steadyrun._data import GENERATORS
from steadyrun._microbatches._models import Models, Trained
from steadyrun._tensors import fingerprint, is_lazy, is_sharded
from steadyrun.dist import Team
from steadyrun.errors import UsageError

# Weights and buffers are watched as such, and the data belongs to the feed.
_SEEN_ELSEWHERE = nn.Module, Optimizer, DataLoader, Dataset, Sampler


def _refusal(cause: str, repair: str) -> UsageError:
    return UsageError(
        f"microbatches= gives the same bits on any process count, but {cause}. {repair}, or use "
        "accumulate= instead."
    )


def refuse_what_would_differ(trained: Trained, team: Team, microbatches: int) -> None:
    """On all ranks together, after the restore."""
    if team.size > microbatches:
        raise UsageError(
            f"There are {team.size} processes, but a step has only {microbatches} micro-batches. "
            f"Start at most {microbatches}; or in a new run, raise microbatches=."
        )
    models = Models(trained.modules, trained.tensors)

    def check() -> str:
        refuse_models(models, team)
        for name, obj in trained.others.items():
            if isinstance(obj, Optimizer):
                _refuse_optimizer(name, obj)
        buffers = (buffer for layer in models.layers for buffer in layer.buffers(recurse=False))
        whole = [one for one in (*models.parameters, *buffers) if not is_sharded(one)]
        return fingerprint(whole) if team.size > 1 else ""

    if len(set(team.on_all(check))) > 1:
        raise _refusal(
            "the ranks' models differ", "Build the same one on every rank, under the same seed"
        )


def refuse_models(models: Models, team: Team) -> None:
    for layer in models.layers:
        if isinstance(layer, nn.SyncBatchNorm):
            raise _refusal(
                "SyncBatchNorm joins as many batches as there are ranks", "Use BatchNorm"
            )
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
            raise _refusal("it cannot sum an embedding's sparse gradient", "Pass sparse=False")
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise _refusal(
                "an embedding's max_norm changes the rows that each rank looks up",
                "Leave it out, and call renorm_ on the weight after the optimizer's step",
            )
    for wrapper in models.ddp:
        if _torch_private.has_comm_hook(wrapper):
            raise _refusal("DDP's communication hook would never be called", "Remove the hook")
        if wrapper.static_graph:
            raise _refusal("static_graph=True makes DDP sum in its own order", "Leave it out")
        if wrapper.process_group.size() != team.size:
            raise _refusal("DDP spans only some of the ranks", "Leave out its process_group")
    everyone = list(range(team.size))
    for parameter in models.parameters:
        if is_lazy(parameter):
            raise _refusal("a lazy module is built in its first pass", "Call it before the loop")
        mesh = parameter.device_mesh if is_sharded(parameter) else None  # type: ignore[attr-defined]
        if mesh is not None and (parameter not in models.sharded or mesh.mesh.tolist() != everyone):
            raise _refusal(
                "a parameter is sharded otherwise than by FSDP2 over all ranks",
                "Track the outermost module, and give fully_shard a mesh of one dimension",
            )


def _refuse_optimizer(name: str, optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for dtype, device in {(p.dtype, p.device) for p in group["params"] if is_sharded(p)}:
            what = f"{name} ({'fused ' * bool(group.get('fused'))}{type(optimizer).__name__})"
            repair = "Use AdamW without fused=True on float32 parameters, or DDP in place of FSDP2"
            try:
                results = [_stepped(optimizer, group, dtype, device, rows) for rows in (64, 1)]
            except Exception as error:
                raise _refusal(f"{what} cannot be tried on shards ({error})", repair) from error
            if not torch.equal(*results):
                cause = f"{what} steps {dtype} on {device.type} otherwise when it is cut otherwise"
                raise _refusal(cause, repair)


def _stepped(
    optimizer: Optimizer,
    group: dict[str, object],
    dtype: torch.dtype,
    device: torch.device,
    rows: int,
) -> torch.Tensor:
    """A few steps on a matrix in shards of `rows`. Kernels treat the end of a tensor apart."""
    generator = torch.Generator().manual_seed(0)
    weights, *gradients = torch.randn(4, 64, 31, generator=generator, device="cpu").to(
        device, dtype
    )
    shards = [nn.Parameter(part.clone()) for part in weights.split(rows)]
    trial = copy.copy(optimizer)  # without its hooks
    trial.state = defaultdict(dict)
    trial.param_groups = [{**group, "params": shards, "lr": 0.013}]
    for gradient in gradients:
        for shard, part in zip(shards, gradient.split(rows), strict=True):
            shard.grad = part.clone()
        trial.step()
    return torch.cat([shard.detach() for shard in shards])


class Watch:
    """Sees that a micro-batch leaves nothing behind that the next on its rank would find."""

    def __init__(self, models: Models, trained: Trained, *, is_thorough: bool) -> None:
        """Of the tracked objects, only generators are cheap enough to look at in every pass."""
        self._models, self._trained = models, trained
        self._names = [
            name
            for name, one in trained.others.items()
            if isinstance(one, GENERATORS) or (is_thorough and not isinstance(one, _SEEN_ELSEWHERE))
        ]
        self._gathers = 0  # FSDP2's own collectives

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        states = self._states()
        before = self._counts()
        with ExitStack() as counting:
            for group in self._models.fsdp:
                vars(group)["unshard"] = partial(self._counted, group.unshard)
                counting.callback(vars(group).pop, "unshard")
            yield
        versions, collectives = self._counts()
        now = self._states()
        if versions != before[0]:
            raise _refusal(
                "a parameter was changed inside the loop over sr.accumulate",
                "Step the optimizer after that loop",
            )
        for name in (name for name in states if states[name] != now[name]):
            if isinstance(self._trained.others[name], GENERATORS):
                raise _refusal(
                    f"each rank draws from {name} for its own micro-batches",
                    "Inside the loop over sr.accumulate, draw from the global generators",
                )
            raise _refusal(
                f"each rank changes {name} inside the loop over sr.accumulate, for its own batches",
                "Change it after that loop, and gather what comes from a batch with run.log",
            )
        if collectives != before[1]:
            raise _refusal(
                "the ranks exchanged values inside the loop over sr.accumulate",
                "Compute each micro-batch's loss from that batch alone",
            )
        if any(parameter.grad is not None for parameter in self._models.sharded):
            raise _refusal(
                "a loss inside the loop over sr.accumulate uses a parameter's shard directly",
                "Compute that term in the module's forward, or after that loop",
            )

    def _counted(self, gather: Callable[..., None], *args: object, **kwargs: object) -> None:
        before = _collectives()
        gather(*args, **kwargs)
        self._gathers += _collectives() - before

    def _states(self) -> dict[str, str]:
        return {name: fingerprint(self._trained.capture(name)) for name in self._names}

    def _counts(self) -> tuple[list[int], int]:
        return _torch_private.versions(self._models.parameters), _collectives() - self._gathers


def _collectives() -> int:
    return sum(map(_torch_private.collectives_begun, _torch_private.process_groups(Team.LABEL)))
