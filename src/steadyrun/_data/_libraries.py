"""What the loaders of Accelerate, WebDataset and Hugging Face need. None is imported here."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

from steadyrun._lazy import loaded_types


def is_prepared(part: object) -> bool:
    """Whether it is a loader from `accelerator.prepare`, which deals out its batches itself."""
    return issubclass(type(part), loaded_types("accelerate.data_loader", "DataLoaderStateMixin"))


def show_step(prepared: Any, last: bool) -> None:
    """`accumulate` and `gather_for_metrics` ask the loader whether this batch is its last.

    It answers for the batch that was read ahead, and after the last for none, so it is told.
    """
    prepared.end_of_dataloader = last
    if prepared.gradient_state.active_dataloader is not prepared:
        prepared.end()
        prepared.gradient_state._add_dataloader(prepared)


def unprepared(loader: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The plain loader within a prepared one, and what moves its batches to the device."""
    if not is_prepared(loader) or loader.batch_sampler is None or "device" not in vars(loader):
        return loader, lambda batch: batch
    send = sys.modules["accelerate.utils"].send_to_device
    return loader.base_dataloader, lambda b: b if loader.device is None else send(b, loader.device)


def unsharded(sampler: Any) -> object:
    is_shard = isinstance(sampler, loaded_types("accelerate.data_loader", "BatchSamplerShard"))
    return sampler.batch_sampler if is_shard else sampler


def stage_types() -> tuple[type, ...]:
    return loaded_types("webdataset", "PipelineStage", "ResampledShards")


def set_stages_epoch(parts: Iterable[Any], epoch: int) -> None:
    """`detshuffle` counts its own passes from -1, and a count in a worker ends with the worker."""
    for part in parts:
        if issubclass(type(part), stage_types()) and type(vars(part).get("epoch")) is int:
            part.epoch = max(part.epoch, epoch - 1)


def drop_first_pass(parts: Iterable[Any]) -> None:
    """Accelerate has a `StatefulDataLoader` begin its first epoch as soon as it is prepared."""
    kinds = loaded_types("torchdata.stateful_dataloader", "StatefulDataLoader")
    for part in parts:
        if issubclass(type(part), kinds) and vars(part).get("_initial_iter_for_state_dict"):
            part.load_state_dict({})


def is_hugging_face_stream(part: object) -> bool:
    return issubclass(type(part), loaded_types("datasets", "IterableDataset"))


def has_shuffle_buffer(part: object) -> bool:
    """Whether it is a Hugging Face stream with samples that its `state_dict` leaves out."""
    buffers = loaded_types("datasets.iterable_dataset", "BufferShuffledExamplesIterable")
    pending = [vars(part).get("_ex_iterable")] if is_hugging_face_stream(part) else []
    while pending:
        if isinstance(stage := pending.pop(), buffers):
            return True
        if stage is not None:
            pending += [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return False
