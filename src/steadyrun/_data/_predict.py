"""Evaluation that counts each sample once, on any number of ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from steadyrun import dist, seeding
from steadyrun._data import _libraries
from steadyrun._data._fetch import Fetcher
from steadyrun._data._order import Items, Order, fingerprint_of
from steadyrun._data._outline import split_of
from steadyrun._data._parts import Loader, Parts
from steadyrun._data._source import length_of
from steadyrun._data._stream_parts import iterates_as_torch_does
from steadyrun._tensors import whole
from steadyrun.dist import Layout, Team
from steadyrun.errors import UsageError


def predict(fn: Callable[[Any], Any], loader: Iterable[object]) -> Any:
    """`fn`'s outputs for every sample of `loader`, once each and in order, on every rank.

    `fn` takes a batch, under `torch.no_grad()`. It returns a tensor, array or list with a row for
    each sample, or a tuple or dict of those, and the rows are joined. Shuffling and `drop_last`
    are ignored. All ranks must call, with the same loader; they share the batches. Every call
    draws the same random numbers, and leaves the global generators as they were. Put the model in
    eval mode yourself. In a pipeline, `fn` returns None on all stages but the last.

    >>> import torch, steadyrun as sr
    >>> loader = torch.utils.data.DataLoader(range(5), batch_size=2)
    >>> sr.predict(lambda x: {"square": x * x}, loader)
    {'square': tensor([ 0,  1,  4,  9, 16])}
    """
    team = _team(torch.distributed.group.WORLD) if dist.is_initialized() else Team()
    layout = dist.layout_for_any_model(team)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    outputs = []
    with seeding.preserved(accelerator), torch.no_grad():
        for batch, (index, counts) in _batches(loader, team, layout):
            seeding.reseed(seeding.derive("predict", index), accelerator)
            output = fn(batch)
            output = _map_leaves(_own_copy, output)  # fn may fill one buffer each time
            if counts:
                outputs.append(output)
    if team.size > 1:
        shares = _of_each_share(team.exchange(_map_leaves(_Travelling.of, outputs)), layout)
        in_turn = (share[turn : turn + 1] for turn in range(len(shares[0])) for share in shares)
        outputs = _map_leaves(_Travelling.arrive, list(chain.from_iterable(in_turn)))
    if not outputs:
        raise ValueError("sr.predict got an empty loader, so there is nothing to return.")
    return _join(outputs)


@lru_cache(maxsize=1)
def _team(world: object) -> Team:
    return Team.form()


def _of_each_share(by_rank: list[list[object]], layout: Layout) -> list[list[object]]:
    """From the ranks that have this one's part of the model, unless they have returned nothing."""
    place = layout.groups[layout.share].index(layout.rank)
    shares = []
    for ranks in layout.groups:
        each = [by_rank[rank] for rank in (*ranks[place : place + 1], *reversed(ranks))]
        shares.append(next((one for one in each if one and one[0] is not None), each[0]))
    return shares


def _batches(
    loader: object, team: Team, layout: Layout
) -> Iterator[tuple[object, tuple[int, bool]]]:
    """This rank's batches, each with its number and whether it counts."""
    seeding.reseed(seeding.derive("predict"))
    if isinstance(loader, list):
        loader = DataLoader(loader, batch_size=None, collate_fn=lambda batch: batch)  # type: ignore[arg-type]
    loader, place = _libraries.unprepared(loader)
    if not iterates_as_torch_does(loader) or isinstance(loader.dataset, IterableDataset):
        if layout.count > 1:
            raise TypeError(
                "On several ranks sr.predict needs a plain DataLoader over a map-style dataset, "
                "to share out its samples. For a stream, loop yourself and use sr.dist.mean."
            )
        return ((batch, (index, True)) for index, batch in enumerate(loader))

    parts, batches = Parts(loader), _all_in_order(loader)
    if team.size > 1:
        _check_alike((fingerprint_of(batches), length_of(loader.dataset), split_of(parts)), team)
    # Every rank calls fn equally often, since a sharded model's forward pass is a collective.
    padded = len(batches) + -len(batches) % layout.count
    tasks = [
        (batches[i % len(batches)], seeding.derive("read", i), (i, i < len(batches)))
        for i in range(layout.share, padded, layout.count)
    ]
    fetcher = Fetcher(loader, salt="")
    fetcher.hold(parts.generators(loader.dataset, loader.collate_fn))
    batches_read = fetcher.fetch(tasks, seeding.derive("read", -1))
    return ((place(batch), label) for batch, label in batches_read)


def _all_in_order(loader: Loader) -> Items:
    """The indices of each batch, without the shuffling and `drop_last` of torch's samplers."""
    order = Order(loader, 0, 1, sharded=False)
    size, order.sampler = order.batch_size, _libraries.unsharded(order.sampler)
    if size is None and type(order.sampler).__iter__ is BatchSampler.__iter__:
        size, order.sampler = order.sampler.batch_size, order.sampler.sampler
    if isinstance(order.sampler, (RandomSampler, WeightedRandomSampler, DistributedSampler)):
        items: Iterator[object] = iter(range(len(loader.dataset)))  # type: ignore[arg-type]
    elif isinstance(order.sampler, SubsetRandomSampler):
        items = iter(order.sampler.indices)
    else:
        items = chain(*order.draw(seeding.derive("predict")))
    return list(iter(lambda: list(islice(items, size)), []) if size else items)


def _check_alike(view: object, team: Team) -> None:
    if any(other != view for other in team.exchange(view)):
        raise UsageError(
            "sr.predict got a different loader on each rank, so some samples would be missed. "
            "It shares out the work itself: give every rank the same loader, over all the samples."
        )


def _own_copy(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return whole(value).clone()
    return value.copy() if isinstance(value, np.ndarray) else value


class _Travelling:
    """A tensor between ranks. It arrives on the receiver's device of the same type."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # A copy, since pickling a view would send all of its storage.
        self._tensor, self._device = tensor.to("cpu", copy=True), tensor.device.type

    @classmethod
    def of(cls, value: object) -> object:
        return cls(value) if isinstance(value, torch.Tensor) else value

    @classmethod
    def arrive(cls, value: object) -> object:
        return value._tensor.to(value._device) if isinstance(value, cls) else value


def _map_leaves(change: Callable[[Any], object], value: object) -> Any:
    if isinstance(value, Mapping):
        return {key: _map_leaves(change, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return _like(value, [_map_leaves(change, item) for item in value])
    return change(value)


def _like(sequence: Any, items: list[object]) -> object:
    return sequence._make(items) if hasattr(sequence, "_make") else type(sequence)(items)


def _join(outputs: list[Any]) -> object:
    first = outputs[0]
    if isinstance(first, Mapping):
        return {key: _join([output[key] for output in outputs]) for key in first}
    if isinstance(first, tuple):
        return _like(first, [_join(list(column)) for column in zip(*outputs, strict=True)])
    if isinstance(first, list):
        return list(chain.from_iterable(outputs))
    if isinstance(first, (torch.Tensor, np.ndarray)) and first.ndim:
        return torch.cat(outputs) if isinstance(first, torch.Tensor) else np.concatenate(outputs)
    raise TypeError(
        f"sr.predict's function returned {first!r}, which has no row for each sample. Return "
        "per-sample values, as with reduction='none', and average the result."
    )
