"""Each loop's layout of the ranks: as given, as the tracked models show it, and as stored."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

from steadyrun import dist
from steadyrun._changes import Change, is_allowed, refuse_unless_allowed
from steadyrun._format import Phase
from steadyrun._session._loop import Loop, Plan
from steadyrun._session._options import Options
from steadyrun._session._resume import Resume
from steadyrun._session._stages import steadied
from steadyrun._tracking import Registry, Spread
from steadyrun.dist import Layout, Team
from steadyrun.errors import ChangeError

_SETTING = "run.data_mesh"


class Parallel:
    def __init__(self, options: Options, team: Team, registry: Registry) -> None:
        self._options, self._team, self._registry = options, team, registry
        mesh = options.data_mesh
        if len(set(team.exchange(mesh is None))) > 1:
            raise ValueError("Only some ranks were given a data_mesh. Pass it on all.")
        self._given = None if mesh is None else Layout.along(mesh, team)
        self._spread: Spread | None = None
        self._stages = ExitStack()
        dist.declare(self._given)

    def enter_loop(self, plan: Plan, number: int, resume: Resume) -> Layout:
        """On all ranks together."""
        self.close()
        if self._team.size == 1:
            return Layout()
        spread = self._spread = self._registry.spread()
        data = plan.data
        deals = data is None or (data.loader is not None and not data.sharded)
        layout = spread.layout(self._given, deals=deals)
        stored, meta = resume.stored(number), resume.meta
        if stored and resume.is_past(number):
            layout = replace(layout, by_rank=stored.by_rank)  # for the code after that loop
        elif stored and meta and meta.world_size == self._team.size:
            layout = self._resumed(layout, stored, resume)
        self._registry.has_parts = layout.is_split or spread.has_other_layers
        for stage in spread.stages:
            self._stages.enter_context(steadied(stage, own_numbers=not layout.by_rank))
        return layout

    def _resumed(self, layout: Layout, stored: Phase, resume: Resume) -> Layout:
        then, now = stored.shares or list(range(self._team.size)), list(layout.shares)
        allowed = self._options.allow_change
        goes_on_by_rank = stored.by_rank and layout.is_split and not is_allowed(_SETTING, allowed)
        if then == now or (goes_on_by_rank and stored.shares is None):  # nobody noted the layout
            return replace(layout, by_rank=goes_on_by_rank)
        change = Change(_SETTING, then, now)
        refuse_unless_allowed([change], allowed, self._options.dir)
        resume.changes.append(change)
        return layout

    def refuse_a_wrong_past(self, loop: Loop) -> None:
        """On all ranks. Seeds or batches by rank were right for some scripts, and not for all.

        Format 1 kept one rank's copy of a replicated DTensor, so it may take a step to show.
        """
        if not loop.layout.by_rank or self._spread is None:
            return
        if name := self._spread.drifted_apart(loop.layout):
            raise ChangeError(
                f"The run in {self._options.dir} was begun by a steadyrun that gave every rank its "
                "own batches and random numbers. Its tensor-parallel ranks needed the same, and "
                f"{name} has drifted apart between them, so its results are wrong. Use a new "
                f"folder, or go on from them with allow_change=['{_SETTING}']."
            )

    def close(self) -> None:
        self._stages.close()
        self._spread = None
