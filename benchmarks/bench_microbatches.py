"""A transformer's step of 8 micro-batches on 2 ranks, against DDP with `no_sync`."""

import copy
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import steadyrun as sr
from benchmarks.harness import ON_CPUS, Result, against, interleave, scratch, seconds
from tests.support.processes import reaping, run_ranks

MICROBATCHES, RANKS, ROUNDS = 8, 2, 9
VOCABULARY, WIDTH, LAYERS, TOKENS, BATCH = 4096, 256, 4, 128, 8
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


def measure() -> Iterator[Result]:
    with scratch() as root, reaping():
        samples, _ = run_ranks(RANKS, step_times, root, env=ON_CPUS | {"OMP_NUM_THREADS": "1"})
    yield from against(samples, PEER, {OURS: 1.15})
