"""From a map-style loader's indices to its batches, each read under a seed of its own."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch.utils.data import TensorDataset, default_collate, get_worker_info

from steadyrun import _torch_private, seeding
from steadyrun._data import _workers
from steadyrun._data._generators import Generator, seed_each, seeded
from steadyrun._data._parts import Loader, Parts

Label = TypeVar("Label")
_workers_generators: list[Generator] = []  # in a worker: those of its dataset and collate_fn


class _Request(NamedTuple):
    seed: int
    salt: str
    indices: Any

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker unpickles each request just before it serves it. Seeding there needs no wrapper
        # around the dataset, so get_worker_info().dataset is still the user's own.
        return _seed_then, tuple(self)


def _seed_then(seed: int, salt: str, indices: object) -> object:
    seeding.reseed(seed)
    if _workers_generators:
        seed_each(_workers_generators, seeding.derive(seed, salt))
    return indices


def _find_generators(collate_fn: object) -> None:
    if (worker := get_worker_info()) is not None:
        _workers_generators[:] = Parts(worker.dataset).generators(worker.dataset, collate_fn)


class _Queue:
    """A sampler whose contents are set anew for each epoch."""

    def __init__(self) -> None:
        self.items: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.items


class Fetcher:
    """The generators that the dataset and `collate_fn` hold are seeded for each batch too.

    So a batch is the same whichever worker reads it, and whatever was read before. `salt` stands
    for the seeds that the user gave them; with None they are left alone.
    """

    def __init__(
        self,
        loader: Loader,
        salt: str | None,
        *,
        persistent: bool = False,
        device: torch.device | None = None,
    ) -> None:
        self._loader, self._device, self._salt = loader, device, salt or ""
        self._seeds_held = salt is not None
        self._held: list[Generator] = []
        self._seeded: list[Generator] = []
        self._persistent = persistent
        self._queue = _Queue()
        self._inner: Loader | None = None
        is_usual = loader.collate_fn is default_collate and _torch_private.collates_as_usual()
        self._table = _plain_table(loader) if is_usual else None
        self._collate = _collate if is_usual else loader.collate_fn

    def hold(self, generators: list[Generator], left_alone: Sequence[Generator] = ()) -> None:
        """Take note of the generators that were found in the dataset and `collate_fn`."""
        self._held = generators
        self._seeded = [g for g in generators if self._seeds_held and g not in left_alone]

    def fetch(
        self, tasks: Iterable[tuple[object, int, Label]], workers_seed: int
    ) -> Iterator[tuple[object, Label]]:
        """For each (indices, seed, label), the batch and its label."""
        loader = self._loader
        if loader.num_workers or (loader.pin_memory and torch.accelerator.is_available()):
            if self._inner is None:
                self._inner = self._rebuilt(self._queue, persistent_workers=self._persistent)
            return self._through(self._inner, tasks, workers_seed)
        read = self._read_seeded if self._seeded else self._read
        return ((read(indices, seed), label) for indices, seed, label in tasks)

    def look_at(
        self, indices: list[Any], look: Callable[[Any], Any], others: list[Generator]
    ) -> list[Any]:
        """`look` at single samples, each under a fixed seed. No generator is disturbed,
        nor any of the `others`.

        With workers, they read: the dataset may open a file that must not be forked.
        """
        loader, seeds = self._loader, [seeding.derive("look", repr(index)) for index in indices]
        if loader.num_workers:
            requests = list(map(_Request, seeds, repeat(self._salt), indices))
            workers = min(loader.num_workers, 2)  # each has to start, and reads only a few
            options = {"num_workers": workers, "pin_memory": False, "collate_fn": look}
            return list(_workers.start(self._rebuilt(requests, batched=False, **options), 0))
        seen = []
        with seeding.preserved(self._device):
            for index, seed in zip(indices, seeds, strict=True):
                seeding.reseed(seed, self._device)
                salted = seeding.derive(seed, self._salt)
                with seeded(others, salted), seeded(self._held, salted):
                    seen.append(look(loader.dataset[index]))
        return seen

    def samples(self, indices: object, seed: int) -> Any:
        """What `collate_fn` gets for a batch, read in this process. It reseeds the generators."""
        with seeded(self._seeded, seeding.derive(seed, self._salt)):
            return self._samples(indices, seed)

    def close(self) -> None:
        """Let persistent workers go now, and not whenever the garbage collector runs."""
        self._queue.items, self._inner = iter(()), None

    def _rebuilt(self, requests: object, batched: bool = True, **options: object) -> Loader:
        loader = self._loader
        if batched and loader.batch_sampler is not None:
            options["batch_sampler"] = requests
        else:
            options |= {"sampler": requests, "batch_size": None}
        may_hold = self._seeds_held and (self._held or loader.worker_init_fn)
        find = partial(_find_generators, loader.collate_fn) if may_hold else None
        return _workers.rebuilt(loader, find, **options)

    def _read_seeded(self, indices: object, seed: int) -> object:
        with seeded(self._seeded, seeding.derive(seed, self._salt)):
            return self._read(indices, seed)

    def _read(self, indices: Any, seed: int) -> object:
        if self._table is not None and set(map(type, indices)) == {int}:
            rows = torch.tensor(indices, device="cpu")
            return [column[rows] for column in self._table.tensors]
        collate = self._loader.collate_fn if self._loader.batch_sampler is None else self._collate
        return collate(self._samples(indices, seed))

    def _samples(self, indices: Any, seed: int) -> Any:
        seeding.reseed(seed, self._device)
        dataset = self._loader.dataset
        if self._loader.batch_sampler is None:
            return dataset[indices]
        if read_many := getattr(dataset, "__getitems__", None):
            return read_many(indices)
        return [dataset[index] for index in indices]

    def _through(
        self, inner: Loader, tasks: Iterable[tuple[object, int, Label]], workers_seed: int
    ) -> Iterator[tuple[object, Label]]:
        labels: deque[Label] = deque()
        reading = ExitStack()
        has_workers = inner.num_workers > 0  # a closure over `inner` would keep its workers alive

        def requests() -> Iterator[object]:
            for indices, seed, label in tasks:
                labels.append(label)
                if has_workers:
                    yield _Request(seed, self._salt, indices)
                else:
                    seeding.reseed(seed, self._device)
                    reading.enter_context(seeded(self._seeded, seeding.derive(seed, self._salt)))
                    yield indices

        self._queue.items = requests()
        for batch in _workers.start(inner, workers_seed):
            reading.close()
            yield batch, labels.popleft()


def _collate(samples: Any) -> object:
    """`default_collate`, without its search for the type in the usual case: tuples of tensors."""
    if type(samples[0]) is not tuple or len(set(map(len, samples))) > 1:
        return default_collate(samples)
    return [
        torch.stack(column) if _is_plain(column[0]) else default_collate(column)
        for column in cast("Iterator[Any]", zip(*samples, strict=True))
    ]


def _is_plain(value: object) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested


def _plain_table(loader: Loader) -> TensorDataset | None:
    """The dataset, if indexing its tensors gives what collating would, ten times sooner."""
    dataset = loader.dataset
    if type(dataset) is not TensorDataset:
        return None
    plain = all(
        _is_plain(column)
        and column.is_contiguous()
        and not column.requires_grad
        and (column.dtype.is_signed or column.element_size() == 1)  # uint16 cannot be indexed
        for column in dataset.tensors
    )
    return dataset if plain and loader.batch_sampler is not None else None
