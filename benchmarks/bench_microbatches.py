"""A transformer's step of 8 micro-batches on 2 ranks, against DDP with `no_sync`; its memory."""

import copy
import ctypes
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import steadyrun as sr
from benchmarks.harness import (
    ON_CPUS,
    Result,
    against,
    interleave,
    reset_peak,
    resident,
    scratch,
    seconds,
)
from tests.support.processes import reaping, run_ranks

MICROBATCHES, RANKS, ROUNDS = 8, 2, 9
VOCABULARY, WIDTH, LAYERS, TOKENS, BATCH = 4096, 256, 4, 128, 8
M_MMAP_THRESHOLD = -3  # from glibc's malloc.h
OURS, PEER = "A step of 8 micro-batches on 2 ranks", "DDP with `no_sync`"


def transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
    body = nn.TransformerEncoder(layer, LAYERS)
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), body, nn.Linear(WIDTH, VOCABULARY))


def backward(model: nn.Module, tokens: torch.Tensor, scale: float) -> None:
    (nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()) * scale).backward()


def step_times(root: Path) -> dict[str, list[float]]:
    torch.set_num_threads(1)
    with sr.Run(root) as run:
        text = torch.randint(VOCABULARY, (BATCH * MICROBATCHES * (ROUNDS + 2), TOKENS))
        ours = transformer()
        peer = nn.parallel.DistributedDataParallel(copy.deepcopy(ours))
        opt, peers_opt = (torch.optim.AdamW(model.parameters()) for model in (ours, peer))
        run.track(model=ours, opt=opt)
        steps = run.steps(DataLoader(text, BATCH), microbatches=MICROBATCHES)
        *early, last = text[: BATCH * MICROBATCHES // RANKS].split(BATCH)

        def our_step() -> None:
            for tokens, scale in sr.accumulate(next(steps), ours):
                backward(ours, tokens, scale)
            sr.optim.clip_grad_norm_(ours, 1.0)
            opt.step()
            opt.zero_grad()

        def peers_step() -> None:
            with peer.no_sync():
                for tokens in early:
                    backward(peer, tokens, RANKS / MICROBATCHES)
            backward(peer, last, RANKS / MICROBATCHES)
            nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
            peers_opt.step()
            peers_opt.zero_grad()

        trials = {OURS: lambda: seconds(our_step), PEER: lambda: seconds(peers_step)}
        samples = interleave(trials, ROUNDS)
        run.finish()
        list(steps)
    return samples


def extra_memory(root: Path) -> tuple[float, float]:
    """In MB: what a step's peak has over that of one backward pass, and a gradient."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 64 << 10)  # so that freed tensors leave at once
    with sr.Run(root) as run:
        run.track(model=(model := transformer()))
        text, peaks = torch.randint(VOCABULARY, (2 * MICROBATCHES, 1, 8)), []
        for batches in run.steps(list(text), microbatches=MICROBATCHES):  # the first warms up
            for passes in ([(batches[0], 1.0)], sr.accumulate(batches, model)):
                reset_peak()
                for tokens, scale in passes:
                    backward(model, tokens, scale)
                peaks.append(resident("VmHWM"))
                model.zero_grad()
    return peaks[-1] - peaks[-2], sum(parameter.nbytes for parameter in model.parameters()) / 1e6


def measure() -> Iterator[Result]:
    env = ON_CPUS | {"OMP_NUM_THREADS": "1"}
    with scratch() as root, reaping():
        samples, _ = run_ranks(RANKS, step_times, root / "time", env=env)
        extra, gradient = max(run_ranks(RANKS, extra_memory, root / "memory", env=env))
    yield from against(samples, PEER, {OURS: 1.15})
    yield Result("That step's extra memory on a rank", [extra], "a gradient", [gradient], 1, "MB")
