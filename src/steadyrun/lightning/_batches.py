"""Lightning's training loaders, read by the run's feed instead of by Lightning."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from steadyrun._data import Step, length_of
from steadyrun._session import Data
from steadyrun.lightning._private import Internals


class Unread:
    """Stands in for a loader while Lightning measures it, which would also begin to read it."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class Combination:
    """Loaders of which the shorter ones start over. The feed resumes that as it does a stream."""

    def __init__(self, kind: type, loaders: list[Any], mode: str) -> None:
        self._combine, self.loaders, self._mode = kind, loaders, mode

    def __iter__(self) -> Iterator[list[Any]]:
        return (parts for parts, *_ in self._combine(self.loaders, self._mode))


class Fetcher:
    """In place of Lightning's, which reads ahead and so would begin a step too early."""

    def __init__(
        self, inside: Internals, next_step: Callable[[Data, int | None], Step | None]
    ) -> None:
        self._inside, self._next_step = inside, next_step
        self.done, self.fetched = False, 0
        combined, mode = inside.training_data, inside.training_mode
        loaders = combined.flattened = [unread.loader for unread in combined.flattened]
        lengths = set(map(length_of, loaders))
        batches = inside.trainer.num_training_batches  # with limit_train_batches
        self._cap = None if batches == math.inf else batches
        self._is_single = len(loaders) == 1
        if self._is_single:
            loader = loaders[0]
        elif mode == "min_size" or (len(lengths) == 1 and None not in lengths):
            loader = tuple(loaders)
        else:
            loader = Combination(type(combined), loaders, mode)
        # Lightning has given each rank its share, unless the script has done that itself.
        self._data = Data(loader, sharded=inside.trainer.world_size > 1)

    def __iter__(self) -> Fetcher:
        self.done, self.fetched = False, 0
        return self

    def __next__(self) -> tuple[Any, int, int]:
        step = self._next_step(self._data, self._cap)
        self.done = step is None or step.epoch_end
        if step is None:
            raise StopIteration
        parts = [step.payload] if self._is_single else list(step.payload)
        return self._inside.as_batch(parts), 0, 0

    def teardown(self) -> None:
        """The feed ends the workers."""
