"""Seeding Python, NumPy and torch together."""

import contextlib
import os
import random
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
import xxhash

from steadyrun._numbers import seed_number

__all__ = ["seed_worker", "set_seed"]

_WORD = 0xFFFF_FFFF  # NumPy's global generator takes 32 bits, and torch's on the CPU uses no more
_last_set: int | None = None

# `reseed` runs twice a step, on cold caches, where each lookup and wrapper costs microseconds.
_CPU, _PYTHONS = torch.device("cpu"), random.seed.__self__  # type: ignore[attr-defined]
_seed_torch, _seed_numpy = torch.default_generator.manual_seed, np.random.seed
_seed_python = super(random.Random, _PYTHONS).seed  # all that `random.seed` does with an int


def set_seed(seed: int, deterministic: bool = False) -> None:
    """Seed Python, NumPy, torch and every accelerator with `seed`, from 0 to 2**64 - 1.

    `deterministic` also makes torch use deterministic kernels, or raise where it has none; call it
    before the first CUDA operation. False leaves those settings as they are.

    >>> set_seed(66)
    >>> random.random(), np.random.rand()
    (0.0708089270590726, 0.1542875781312758)
    """
    global _last_set
    seed = _last_set = seed_number(seed)
    random.seed(seed)
    np.random.seed(seed if seed <= _WORD else [seed & _WORD, seed >> 32])
    torch.manual_seed(seed)
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.deterministic = True
        torch.use_deterministic_algorithms(True)


def seed_worker(worker_id: int) -> None:
    """A `worker_init_fn` for loaders outside a `Run`, which seeds its own.

    Python's and NumPy's draws then differ between workers, epochs and ranks, and repeat after the
    same `set_seed`.

    >>> loader = torch.utils.data.DataLoader(range(8), worker_init_fn=seed_worker)
    """
    from steadyrun import dist

    # Each epoch, the loader draws a new seed for its workers from the main process's generator.
    seed = derive("worker", torch.initial_seed(), worker_id, dist.get_rank())
    reseed(seed)


def scripts_seed() -> int | None:
    """The seed that the script has given torch, if any. Unseeded, torch has 64 random bits."""
    seed = torch.initial_seed()
    return seed if seed <= _WORD or seed == _last_set else None


def derive(*parts: int | str) -> int:
    """A 128-bit seed from `parts`. It decides the bits of stored runs, so it can never change."""
    return xxhash.xxh3_128_intdigest(_spelt(parts))


def derive_each(*before: int | str, share: int) -> Callable[[int], int]:
    """`derive(*before, n, share)` as a function of n, which is cheap enough for every step."""
    form = _spelt(before).replace(b"%", b"%%") + b"i%d;" + _spelt([share])
    return lambda n: xxhash.xxh3_128_intdigest(form % n)


def _spelt(parts: Iterable[int | str]) -> bytes:
    return "".join([f"s{len(p)}:{p}" if isinstance(p, str) else f"i{p:d};" for p in parts]).encode()


def reseed(seed: int, device: torch.device | None = None) -> None:
    """Seed the global generators, and those of `device`'s type, from the 128 bits of `derive`."""
    # All three are Mersenne Twisters, so with equal seeds they could draw equal numbers.
    _seed_torch(seed & _WORD)
    _seed_numpy(seed >> 32 & _WORD)
    _seed_python(seed >> 64 & _WORD)
    _PYTHONS.gauss_next = None
    if device is None or device == _CPU:
        return
    if device.type == "cuda":
        for index, generator in enumerate(_cuda_generators()):  # a model may span several GPUs
            generator.manual_seed((seed >> 96) + index)
    elif device.type != "cpu":
        with torch.accelerator.device_index(device.index):
            torch.get_device_module(device).manual_seed(seed >> 96)


@contextlib.contextmanager
def preserved(device: torch.device | None = None) -> Iterator[None]:
    """On exit, put back the state of each generator that `reseed` seeds."""
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        if device is not None and device.type == "cuda":
            for generator in _cuda_generators():
                restore.callback(generator.set_state, generator.get_state())
        elif device is not None and device.type != "cpu":
            module = torch.get_device_module(device)
            restore.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield


def _cuda_generators() -> tuple[torch.Generator, ...]:
    torch.cuda.init()  # fills the list, and makes no context on any GPU
    return torch.cuda.default_generators
