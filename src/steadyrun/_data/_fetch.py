"""From a map-style loader's indices to its batches, each read under a seed of its own."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate

from steadyrun import _torch_private, seeding
from steadyrun._data import _workers

Label = TypeVar("Label")


class _Request(NamedTuple):
    seed: int
    indices: Any

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker unpickles each request just before it serves it. Seeding there needs no wrapper
        # around the dataset, so get_worker_info().dataset is still the user's own.
        return _seed_then, (self.seed, self.indices)


def _seed_then(seed: int, indices: Any) -> Any:
    seeding.reseed(seed)
    return indices


class _Queue:
    """A sampler whose contents are set anew for each epoch."""

    def __init__(self) -> None:
        self.items: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.items


class Fetcher:
    def __init__(
        self, loader: DataLoader[Any], *, persistent: bool, device: torch.device | None
    ) -> None:
        self._loader, self._device = loader, device
        self._queue = _Queue()
        self._inner: DataLoader[Any] | None = None
        is_usual = loader.collate_fn is default_collate and _torch_private.collates_as_usual()
        self._table = _plain_table(loader) if is_usual else None
        self._collate = _collate if is_usual else loader.collate_fn
        if loader.num_workers or (loader.pin_memory and torch.accelerator.is_available()):
            batching: dict[str, Any] = {"batch_sampler": self._queue}
            if loader.batch_sampler is None:
                batching = {"sampler": self._queue, "batch_size": None}
            self._inner = _workers.rebuilt(loader, persistent=persistent, **batching)

    def fetch(
        self, tasks: Iterable[tuple[Any, int, Label]], workers_seed: int
    ) -> Iterator[tuple[Any, Label]]:
        """For each (indices, seed, label), the batch and its label."""
        if self._inner is not None:
            return self._through(self._inner, tasks, workers_seed)
        return ((self._read(indices, seed), label) for indices, seed, label in tasks)

    def close(self) -> None:
        """Let persistent workers go now, and not whenever the garbage collector runs."""
        self._queue.items, self._inner = iter(()), None

    def _read(self, indices: Any, seed: int) -> Any:
        if self._table is not None and set(map(type, indices)) == {int}:
            rows = torch.tensor(indices, device="cpu")
            return [column[rows] for column in self._table.tensors]
        seeding.reseed(seed, self._device)
        dataset, collate = self._loader.dataset, self._collate
        if self._loader.batch_sampler is None:
            return self._loader.collate_fn(dataset[indices])
        if read_many := getattr(dataset, "__getitems__", None):
            return collate(read_many(indices))
        return collate([dataset[index] for index in indices])

    def _through(
        self, inner: DataLoader[Any], tasks: Iterable[tuple[Any, int, Label]], workers_seed: int
    ) -> Iterator[tuple[Any, Label]]:
        labels: deque[Label] = deque()

        def requests() -> Iterator[Any]:
            for indices, seed, label in tasks:
                labels.append(label)
                if inner.num_workers:
                    yield _Request(seed, indices)
                else:
                    seeding.reseed(seed, self._device)
                    yield indices

        self._queue.items = requests()
        for batch in _workers.start(inner, workers_seed):
            yield batch, labels.popleft()


def _collate(samples: Any) -> Any:
    """`default_collate`, without its search for the type in the usual case: tuples of tensors."""
    if type(samples[0]) is not tuple or len(set(map(len, samples))) > 1:
        return default_collate(samples)
    return [
        torch.stack(column) if _is_plain(column[0]) else default_collate(column)
        for column in cast("Iterator[Any]", zip(*samples, strict=True))
    ]


def _is_plain(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested


def _plain_table(loader: DataLoader[Any]) -> TensorDataset | None:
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
