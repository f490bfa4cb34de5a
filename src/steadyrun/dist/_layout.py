"""Which ranks compute one copy of the model together, and so need the same batches and seeds."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import torch

from steadyrun.dist._team import Team
from steadyrun.errors import UsageError

T = TypeVar("T")


@dataclass(frozen=True)
class Layout:
    """The data is cut into `count` shares, and this rank reads `share`."""

    rank: int = 0
    shares: tuple[int, ...] = (0,)  # each rank's place in the data-parallel dimension
    # Deal and seed by rank all the same, for a run that began so. Its script shares out the data.
    by_rank: bool = False

    @classmethod
    def joining(cls, rank: int, partners: Sequence[Collection[int]]) -> Layout:
        """Each rank is in one share with its `partners`, and with theirs."""
        lowest = list(range(len(partners)))

        def root(one: int) -> int:
            while lowest[one] != one:
                one = lowest[one]
            return one

        for one, others in enumerate(partners):
            for other in others:
                low, high = sorted((root(one), root(other)))
                lowest[high] = low
        numbers: dict[int, int] = {}
        return cls(rank, tuple(numbers.setdefault(root(one), len(numbers)) for one in lowest))

    @classmethod
    def along(cls, data_mesh: object, team: Team) -> Layout:
        """On all ranks together. `data_mesh` is a DeviceMesh or a process group."""

        def place() -> tuple[int, int]:
            if isinstance(data_mesh, torch.distributed.ProcessGroup):
                return data_mesh.rank(), data_mesh.size()
            if not isinstance(data_mesh, torch.distributed.DeviceMesh):
                raise TypeError(
                    f"data_mesh is a DeviceMesh or a process group, not {data_mesh!r}. Pass the "
                    "ranks that get different batches, as in data_mesh=mesh['dp']."
                )
            ranks = data_mesh.mesh.flatten().tolist()
            if team.rank not in ranks:
                raise UsageError(
                    f"Rank {team.rank} is not in its own data_mesh, which has the ranks {ranks}. "
                    "Slice it from a mesh of all ranks, as in data_mesh=mesh['dp']."
                )
            return ranks.index(team.rank), len(ranks)

        shares, sizes = zip(*team.on_all(place), strict=True)
        if len(set(sizes)) > 1:
            raise UsageError(
                f"data_mesh has {min(sizes)} ranks on one rank and {max(sizes)} on another. Slice "
                "it from one mesh of all ranks, as in data_mesh=mesh['dp']."
            )
        return cls(team.rank, shares)

    @cached_property
    def groups(self) -> list[list[int]]:
        """The ranks of each share."""
        groups: list[list[int]] = [[] for _ in set(self.shares)]
        for rank, share in enumerate(self.shares):
            groups[share].append(rank)
        return groups

    @property
    def is_split(self) -> bool:
        """Whether any ranks work on the same batch."""
        return len(self.groups) < len(self.shares)

    @property
    def share(self) -> int:
        return self.rank if self.by_rank else self.shares[self.rank]

    @property
    def count(self) -> int:
        return len(self.shares if self.by_rank else self.groups)

    @property
    def lowest_partner(self) -> int:
        return self.groups[self.shares[self.rank]][0]

    def one_of_each(self, values: Sequence[T]) -> list[T]:
        """From a value for each rank, one for each share."""
        return [values[ranks[0]] for ranks in self.groups]


# As `Run(data_mesh=...)` gave it last. It outlives the run, for an evaluation after the block.
_declared: list[Layout] = []


def declare(layout: Layout | None) -> None:
    _declared[:] = [layout] if layout else []


def declared(team: Team) -> Layout | None:
    return next((layout for layout in _declared if len(layout.shares) == team.size), None)
