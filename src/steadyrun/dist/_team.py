"""Messages among all ranks, on a side channel that training does not use."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from steadyrun.errors import UsageError

T = TypeVar("T")

# One rank may evaluate for hours while the others wait. A dead peer closes its socket, which
# ends the wait at once.
_PATIENCE = timedelta(days=1)
# So few ranks send each other their terms in one hop. An all-reduce goes round a ring twice, and
# each hop wakes threads that take a core from training.
_MOST_DIRECT_RANKS = 8


class Team:
    """The ranks of a job. `Team()` is a lone process, for which every message is a plain call.

    Every rank must make the same calls in the same order, so a team belongs to one thread.
    """

    LABEL = "steadyrun"  # of its process group

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group = group
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()
        self.is_leader = self.rank == 0
        # Finished collectives stay alive a while, so that gloo's threads never free their tensors.
        # That takes an interpreter lock, and before Python 3.12 a loader worker that forks just
        # then hangs for ever. It is also why torch's own `all_gather_object` is not used.
        self._recent: deque[object] = deque(maxlen=8)

    @classmethod
    def form(cls) -> Team:
        """A new channel among all ranks, on the CPU whatever the training backend is."""
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            try:
                return cls(dist.new_group(backend="gloo", timeout=_PATIENCE, group_desc=cls.LABEL))
            except RuntimeError as error:
                raise UsageError(
                    f"The ranks could not connect over gloo, for steadyrun's messages: {error}\n"
                    "If no rank has died, set GLOO_SOCKET_IFNAME to the hosts' shared interface."
                ) from error
        return cls()

    @property
    def connected(self) -> bool:
        """False once the user has destroyed the process group."""
        return self.size == 1 or dist.is_initialized()

    def disband(self) -> None:
        if self._group is not None and self.connected:
            dist.destroy_process_group(self._group)
        self._recent.clear()
        self._group = None  # left to the garbage collector, it would crash a later forked worker

    def board(self, name: str) -> dist.Store | None:
        """Keys and values that all ranks share, also once the process group is destroyed."""
        return None if self._group is None else dist.PrefixStore(name, self._group.get_group_store())

    def exchange(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self._group is None:
            return [value]
        mine = self._padded(value)
        received = [torch.empty_like(mine) for _ in range(self.size)]
        self._wait(dist.all_gather(received, mine, self._group, async_op=True))
        return [_unpack(data) for data in received]

    def collect(self, value: T) -> list[T]:
        """Every rank's value on the leader, and an empty list elsewhere."""
        if self._group is None:
            return [value]
        mine = self._padded(None if self.is_leader else value)  # all are padded to the longest
        received = [torch.empty_like(mine) for _ in range(self.size * self.is_leader)]
        self._wait(dist.gather(mine, received or None, 0, self._group, async_op=True))
        return [value] * self.is_leader + [_unpack(data) for data in received[1:]]

    def collect_distinct(self, values: Mapping[str, T]) -> list[tuple[T, tuple[int, ...]]]:
        """On the leader, each value once, with the ranks that have its key. Lowest ranks first."""
        ranks: dict[str, list[int]] = {}
        for rank, keys in enumerate(self.collect(list(values))):
            for key in keys:
                ranks.setdefault(key, []).append(rank)
        senders = self.on_leader(lambda: {key: group[0] for key, group in ranks.items()})
        sent = self.collect({key: values[key] for key in values if senders[key] == self.rank})
        return [(sent[group[0]][key], tuple(group)) for key, group in ranks.items()]

    def on_leader(self, work: Callable[[], T]) -> T:
        """Run `work` on the leader. All ranks get its result, or its error."""
        if self._group is None:
            return work()
        data = self._padded(attempt(work) if self.is_leader else None)
        self._wait(dist.broadcast(data, 0, self._group, async_op=True))
        return unwrap(cast("list[T | Failure]", [_unpack(data)]))[0]

    def on_all(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank. All ranks get all the results, or the first rank's error."""
        if self._group is None:
            return [work()]
        return unwrap(self.exchange(attempt(work)))

    def start_sum(self, values: Sequence[float]) -> Callable[[], list[float]]:
        """Start adding up `values` over the ranks. The returned function waits for the totals."""
        if self._group is None:
            return lambda: list(values)
        if self.size <= _MOST_DIRECT_RANKS:
            mine = torch.tensor(self.size * [values], dtype=torch.float64, device="cpu")
            terms = torch.empty_like(mine)
            work = dist.all_to_all_single(terms, mine, group=self._group, async_op=True)
        else:
            terms = torch.tensor([values], dtype=torch.float64, device="cpu")
            work = dist.all_reduce(terms, group=self._group, async_op=True)

        totals: list[float] = []

        def wait() -> list[float]:
            if not totals:
                self._wait(work)
                totals.extend(map(sum, zip(*terms.tolist(), strict=True)))
            return totals

        return wait

    def _padded(self, value: object) -> torch.Tensor:
        """`value` as bytes, as many on every rank. Unpickling ignores what follows its end."""
        data = bytearray(pickle.dumps(value))
        size = torch.tensor([len(data)], device="cpu")
        self._wait(dist.all_reduce(size, dist.ReduceOp.MAX, self._group, async_op=True))
        data += bytes(int(size) - len(data))
        return torch.frombuffer(data, dtype=torch.uint8)

    def _wait(self, work: dist.Work) -> None:
        work.wait()
        self._recent.append(work)


def _unpack(data: torch.Tensor) -> Any:
    return pickle.loads(data.numpy().data)


class Failure:
    """An error on its way to the other ranks."""

    def __init__(self, error: Exception) -> None:
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            error = UsageError(f"{type(error).__name__}: {error}")
        self.error = error


def attempt(work: Callable[[], T]) -> T | Failure:
    try:
        return work()
    except Exception as error:
        return Failure(error)


def unwrap(outcomes: Sequence[T | Failure]) -> list[T]:
    for outcome in outcomes:
        if isinstance(outcome, Failure):
            raise outcome.error
    return cast("list[T]", list(outcomes))
