"""Follow a script to one step, look into that, and hold still."""

from __future__ import annotations

import math
import time
import traceback
from pathlib import Path
from typing import NoReturn

import torch

from steadyrun import _torch_private
from steadyrun._check._inspector._batches import Batches, save
from steadyrun._check._inspector._folders import stand_in_for
from steadyrun._check._inspector._frames import debug_the_next_line, when_handled
from steadyrun._check._inspector._layers import Layers
from steadyrun._check._inspector._training import Backward, Weights, trained
from steadyrun._check._probe._rehearsal import Rehearsal, is_breaking
from steadyrun._check._replay._orders import ReplayOrders
from steadyrun._check._replay._past import not_finite
from steadyrun._format import read_record
from steadyrun._microbatches import under_way
from steadyrun._session import Cadence, Options
from steadyrun._tensors import fingerprint
from steadyrun.metrics import Pending, Row, averaged


class Inspector(Rehearsal[ReplayOrders]):
    def __init__(self) -> None:
        super().__init__(ReplayOrders.received())
        self._is_wanted = False  # this Run is the one to replay
        self._backward: Backward | None = None
        self._weights: Weights | None = None
        self._layers: Layers | None = None
        self._batches: Batches | None = None
        self._has_trained = False
        self._began = self._ended = 0  # the last steps that did
        self._loop_ends: set[int] = set()
        self._logged_later: list[Row] = []
        self._deadline = math.inf
        self._warnings: list[str] = []

    def redirect(self, options: Options) -> Options:
        orders = self._orders
        folder, parent = stand_in_for(options.dir, orders), None
        self._is_wanted = folder == orders.folder
        orders.tell("open", asked=str(options.dir), scratch=orders.scratch)
        if self._is_wanted and (source := read_record(folder).get("forked_from")):
            parent = Path(orders.run, source).resolve()  # the parent's newest may be another by now
        if self._is_wanted and options.dir.resolve() != Path(orders.run):
            self._warnings.append(f"The script asks for {options.dir}, and got {orders.run}.")
        off = {"cadence": Cadence(), "may_roll_back": False}  # no saves, and the steps as they were
        return self._kept_apart(options, dir=folder, fork_from=parent, **off)

    def iterating(self) -> None:
        loop = self.session.loop
        if not self._is_wanted or loop is None:
            return
        if self._loop is None:
            self._backward = Backward()
            self._tell("start", ranks=self.session.team.size)
        if loop is not self._loop:
            self._loop_ends |= {self._ended} - {0}
            self._follow(loop)
            self._weights = None
        if loop.feed is not None:
            loop.feed.note_samples()

    def replaying(self, what: str, done: int, total: int) -> None:
        if not done % 100:
            self._tell("alive")

    def reported(self, rows: list[Row]) -> None:
        """The code between two loops may log a key again, in place of what their step had."""
        ends = {*self._loop_ends, *([] if self.session.is_in_loop else [self._ended])} - {0}
        if later := [row for row in rows if row["step"] in ends]:
            self._logged_later += later
            self._tell("finding", logged_later=self._logged_later)

    def step_began(self) -> None:
        session, orders, loop, backward = self.session, self._orders, self._loop, self._backward
        if loop is None or loop.current is None or backward is None:
            return
        self._began = loop.step
        drawn = loop.feed.drawn(loop.current) if loop.feed else []
        self._weights = self._weights or Weights(session.registry)
        is_target = loop.step == orders.target
        if orders.debugged_rank is not None:
            if is_target and orders.debugged_rank == session.team.rank:
                session.events.paused()  # the progress bar would draw over the prompt
                in_trainer = loop.plan.its_limits is not None
                debug_the_next_line(in_trainer=in_trainer, leave=lambda: self._stop("quit"))
            return
        if not is_target and loop.step != orders.before:
            return backward.begin_step({}, None)

        are_zipped = loop.data is not None and isinstance(loop.data.loader, tuple)
        self._batches = Batches(drawn, are_zipped=are_zipped)
        if is_target:  # now, since this rank may come to wait for one that has raised
            facts = {"samples": self._batches.samples, "warnings": self._warnings}
            if orders.batch_file is not None:
                self._warnings += save(loop.current.payload, session.team, orders.batch_file)
            self._tell("finding", epoch=loop.last_epoch, **facts)
        # Hooks would change what torch.compile makes, and only a step shows whether it is used.
        is_eager = self._has_trained and not _torch_private.compiled_graphs()
        if is_target and orders.is_eager:
            torch.compiler.set_stance("force_eager")
        if is_eager or (is_target and orders.is_eager):
            self._layers = Layers(session.registry.objects())
        backward.begin_step(trained(session.registry), self._layers.watch if self._layers else None)
        if (step := under_way()) is not None:
            step.when_summed = backward.measure

    def step_ending(self) -> None:
        session, orders, loop = self.session, self._orders, self._loop
        if loop is None:
            return self._tell("alive")
        if orders.debugged_rank is not None:
            return self._stop("bound") if self._is_at_target else None
        is_found, is_late = self._end_step()
        if is_found or is_late or session.step >= (orders.halt_at or 0):
            session.checkpoints.join()
            self._stop("found" if is_found else "bound")
        # A later start, for the modules or the debugger, then has only one step to take.
        if session.step == orders.before and (orders.save_at or _torch_private.compiled_graphs()):
            session.wishes.save = True

    def _end_step(self) -> tuple[bool, bool]:
        """Tell the step's row. Say whether a search has found its step, or has taken too long."""
        session, orders, step = self.session, self._orders, self.session.step
        assert self._backward is not None
        backward, team, pending = self._backward, session.team, Pending()
        logged = session.history.pending.values.get(step, {})
        pending.values = {step: {key: list(values) for key, values in logged.items()}}
        self._weights = self._weights or Weights(session.registry)
        weight, bits = self._weights.look()
        if orders.seconds is not None and step > orders.recorded + 1:
            self._deadline = min(self._deadline, time.monotonic() + orders.seconds)
        may_overflow = backward.scale is not None and not backward.has_bad_loss
        mine = pending.take(), weight, [bits, *backward.losses], may_overflow
        values, weights, marks, overflows, lates = zip(
            *team.exchange((*mine, time.monotonic() > self._deadline)), strict=True
        )
        row: Row = averaged(values, exact=session.history.is_exact)[0]
        weight = next(filter(None, weights), None)
        if team.is_leader:
            self._tell("step", row=row, weights=weight, bits=fingerprint(list(marks)))
        self._has_trained, self._ended = self._has_trained or bool(backward.losses), step
        if step == orders.before:
            self._tell_findings("_before")
        is_unseen = step > orders.recorded and not all(overflows)
        is_bad = weight or (is_unseen and set(not_finite(row)) - set(orders.excused))
        return bool(orders.searches and is_bad), any(lates)

    @property
    def _is_at_target(self) -> bool:
        return self._loop is not None and self._loop.step == self._orders.target

    def _tell_findings(self, suffix: str = "") -> None:
        layers, batches, backward = self._layers, self._batches, self._backward
        if backward is None:
            return
        found: dict[str, object] = {f"gradients{suffix}": backward.norms()}
        if layers is not None:
            layers.close()
            found[f"outputs{suffix}"] = layers.outputs
        if batches is not None:
            found[f"inputs{suffix}"] = batches.flaws if suffix else batches.flaws_by_sample()
        if not suffix:
            found |= {
                "has_bad_loss": backward.has_bad_loss,
                "is_scaled": backward.scale is not None,
            }
            found |= {"saw_modules": layers is not None, "backward": layers and layers.backward}
            found["is_whole"] = True
        self._layers = self._batches = None
        backward.begin_step({}, None)
        self._tell("finding", **found)

    def _stop(self, why: str, **facts: object) -> NoReturn:
        if self._is_at_target and self._orders.debugged_rank is None:
            self._tell_findings()
        self._halt(why, **facts)

    def _halt(self, why: str, **facts: object) -> NoReturn:
        """A rank that halts alone leaves the others waiting for it, so they never do."""
        debugged, rank = self._orders.debugged_rank, self.session.team.rank
        is_alone = why in ("raised", "break") if debugged is None else debugged == rank
        super()._halt(why, is_alone=is_alone, **facts)

    def left_early(self) -> None:
        self._was_left = True
        if self._loop is not None and is_breaking():
            self._left(None)
        elif self._is_watching_a_step:
            when_handled(self._left)

    def closing(self, error: BaseException | None) -> None:
        if error is not None and self._is_watching_a_step:
            self._left(error)
        super().closing(error)

    @property
    def _is_watching_a_step(self) -> bool:
        """An exception anywhere else is the script's failure, and takes its course."""
        is_open = self._loop is not None and self._loop.step == self._began > self._ended
        return is_open and (self._is_at_target or self._orders.searches)

    def _left(self, error: BaseException | None) -> None:
        if error is not None:
            lines = traceback.format_exception(error)
            self._stop("raised", error=lines[-1].strip(), traceback="".join(lines))
        # Other ranks may not have left, so a row that needs them is given up.
        can_end = self.session.team.size == 1 and self._orders.debugged_rank is None
        is_found = can_end and self.session.step > self._ended and self._end_step()[0]
        if is_found or self._is_at_target:
            self._stop("found" if is_found else "break")
        self._halt_after_the_last_loop("break")
