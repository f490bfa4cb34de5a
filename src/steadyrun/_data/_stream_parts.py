"""What a stream is made of: who batches it, who shares it out, and who holds its state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from typing import Any, cast

from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    IterDataPipe,
    get_worker_info,
)

from steadyrun import seeding
from steadyrun._data import _libraries, _workers
from steadyrun._data._attributes import Attributes, has_state
from steadyrun._data._generators import get_state, seed_each
from steadyrun._data._parts import Loader, Parts
from steadyrun._data._source import Context
from steadyrun._tensors import fingerprint


def iterates_as_torch_does(loader: object) -> bool:
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__


def has_distributed_sampler(parts: Parts) -> bool:
    each = [parts.readers(loader) for loader in parts.loaders()] or [parts.readers()]
    return all(any(isinstance(part, DistributedSampler) for part in one) for one in each)


def batches_of(loader: Loader, seed: int, prepare: Callable[[], None] | None) -> Iterator[object]:
    """Those of a plain loader over a stream. New workers call `prepare`."""
    size, drop_last, dataset = loader.batch_size, loader.drop_last, loader.dataset
    if loader.num_workers or loader.pin_memory or not size or isinstance(dataset, IterDataPipe):
        inner = _workers.rebuilt(loader, prepare, batch_size=size, drop_last=drop_last)
        return _workers.start(inner, seed)
    # torch's iterator would enter its profiler for each batch, which costs more than all of this.
    return _collated(iter(cast("Iterable[Any]", dataset)), size, drop_last, loader.collate_fn)


def _collated(
    samples: Iterator[object], size: int, drop_last: bool, collate: Callable[[list[Any]], object]
) -> Iterator[object]:
    while len(batch := _next_samples(samples, size)) == size:
        yield collate(batch)
        del batch
    if batch and not drop_last:
        yield collate(batch)


def _next_samples(samples: Iterator[object], size: int) -> list[object]:
    """As torch does it, with `next` alone: a stream's `__iter__` may start it over."""
    return list(map(next, repeat(samples, size)))


def seed_workers_generators(epoch: int) -> None:
    if (worker := get_worker_info()) is not None:
        for generator in Parts(worker.dataset).generators(worker.dataset):
            seed_each([generator], seeding.derive(fingerprint(get_state(generator)), epoch))


def tracked_part(parts: Parts, context: Context) -> Any:
    """The loader or stream that resumes by its own state."""
    inner = [part for part in parts.readers() if isinstance(part, (DataLoader, IterableDataset))]
    found = (part for part in parts.named() + inner if has_state(part) and context.holds(part))
    tracked = next((part for part in found if isinstance(part, Iterable)), None)
    for holder in (parts.named()[0], *parts.loaders()):
        workers = getattr(holder, "num_workers", 0)
        if workers and any(part is tracked for part in parts.readers(holder)[1:]):
            raise ValueError(
                f"The stream is tracked, but with num_workers={workers} its state lives in "
                "the workers. Use num_workers=0; or track a torchdata StatefulDataLoader; or "
                "leave the stream untracked, and it is replayed."
            )
    return tracked


def attributes_within(parts: Parts) -> Attributes:
    pairs = [
        (one, one.sampler if one.batch_sampler is None else one.batch_sampler)
        for one in parts.loaders()
    ]
    others = [part for pair in pairs for part in parts.around(*pair)]
    samplers = [part for _, sampler in pairs for part in parts.within(sampler, without=others)]

    def is_stream(part: object) -> bool:
        is_mapped = isinstance(part, Dataset) and not isinstance(part, IterableDataset)
        is_foreign = isinstance(part, DataLoader) or _libraries.is_hugging_face_stream(part)
        is_stage = isinstance(part, (Iterable, *_libraries.stage_types()))
        return is_stage and not (is_mapped or is_foreign or any(part is s for s in samplers))

    streams = list(filter(is_stream, parts.within()))
    held = [part for part in others if isinstance(part, Dataset)] + [p.dataset for p, _ in pairs]
    return Attributes(parts.within(), samplers, streams, held)
