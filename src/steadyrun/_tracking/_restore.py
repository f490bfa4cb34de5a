"""Brings the tracked objects to a checkpoint: first all that can refuse, then the loading."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

from steadyrun._changes import UNSET, Change
from steadyrun._format import Shared
from steadyrun._tracking import _ranks, _reschedule
from steadyrun._tracking._adapter import Adapter
from steadyrun._tracking._as_built import AsBuilt, Compared
from steadyrun._tracking._plan import Plan
from steadyrun._tracking._stored import NOTES, Stored
from steadyrun._wording import abridged
from steadyrun.checkpoint import Reader
from steadyrun.dist import Team
from steadyrun.errors import ChangeError, SteadyrunError


class Restore:
    def __init__(
        self,
        adapters: Mapping[str, Adapter],
        as_built: Mapping[str, AsBuilt],
        reader: Reader,
        team: Team,
        device: torch.device,
        causes: list[Change],
        allowed: list[str],
    ) -> None:
        manifest = reader.manifest
        _check_names(reader, {name: adapter.kind for name, adapter in adapters.items()})
        self.warnings: list[str] = []
        is_new_rank = team.rank >= manifest.run.world_size
        first, first_records = reader, (records := reader.read(NOTES, device=device))
        if manifest.run.world_size != team.size:
            if warning := _ranks.check_new_count(manifest, team.size, adapters.values(), allowed):
                self.warnings.append(warning)
            causes = [*causes, Change("run.world_size", manifest.run.world_size, team.size)]
            first = Reader(manifest, 0)
            first_records = first.read(NOTES, device=device)

        shared = {reader: Shared(), first: Shared()}
        self._compared: list[Compared] = []
        for name, adapter in adapters.items():
            if is_new_rank and adapter.scope == "rank":
                continue
            is_replica = adapter.scope == "replica"
            source, record = (first, first_records[name]) if is_replica else (reader, records[name])
            own_notes = None if is_new_rank else records[name]["notes"]
            stored = Stored(
                source, shared[source], name, record["notes"], own_notes, device, causes, allowed
            )
            self._compared.append(Compared(adapter, as_built[name], stored, record))
        self._plan = Plan(self._compared, is_new_rank=is_new_rank)
        self._has_changes = bool(causes or self._plan.changes)
        self.changes = self._plan.changes
        self.warnings += [_listing(one.stored.stays) for one in self._compared if one.stored.stays]

    def load(self) -> None:
        early = [one for one in self._compared if one.adapter.bind(one.stored)]
        if self._has_changes and any(map(_reschedule.has_lambdas, self._compared)):
            others = (one for one in self._compared if one not in early)
            early += [one for one in others if not one.adapter.role]  # a lambda may read any state
        for one in early:
            self._load(one)
        _reschedule.edit(self._compared)
        for one in self._compared:
            if one not in early:
                self._load(one)

    def load_only(self, is_wanted: Callable[[Adapter], object]) -> None:
        for one in self._compared:
            one.adapter.bind(one.stored)
        for one in self._compared:
            if is_wanted(one.adapter):
                self._load(one)

    def _load(self, one: Compared) -> None:
        try:
            one.adapter.restore(one.stored)
        except (SteadyrunError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, ValueError, KeyError) as error:
            raise one.adapter.misfit([f"{type(error).__name__}: {error}"]) from error
        # So that a later resume can still take the new values.
        stays = {place: change.old for place, change in self._plan.stays[one.adapter.name].items()}
        one.built.in_force = {p: v for p, v in (one.now | stays).items() if v is not UNSET}


def _listing(changes: list[Change]) -> str:
    listing = abridged(changes, 12, "\n  ")
    return (
        f"This state is built differently now, but the checkpoint's value stays:\n  {listing}\n"
        f"To take a new value, name it, as in allow_change=[{changes[0].name!r}]."
    )


def _check_names(reader: Reader, now: dict[str, str]) -> None:
    then = reader.manifest.run.kinds
    problems = [f"{name} is in the checkpoint, but not tracked" for name in then.keys() - now]
    problems += [f"{name} is tracked, but not in the checkpoint" for name in now.keys() - then]
    problems += [
        f"{name} was tracked as a {then[name]!r}, and now as a {now[name]!r}"
        for name in now.keys() & then
        if then[name] != now[name]
    ]
    if problems:
        raise ChangeError(
            f"The tracked objects differ from those in {reader.manifest.folder}: "
            f"{'; '.join(sorted(problems))}. Track the same names as before, or use a new "
            "folder and sr.load_weights."
        )
