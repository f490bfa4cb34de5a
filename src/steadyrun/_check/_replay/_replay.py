"""The starts of a script that a replay takes: most often one, and more where one cannot tell."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir
from typing import Any, BinaryIO

from steadyrun import paths
from steadyrun._check._check import Display
from steadyrun._check._replay._copy import duplicate
from steadyrun._check._replay._history import compare
from steadyrun._check._replay._orders import ReplayOrders
from steadyrun._check._replay._past import NoSuchStepError, Past
from steadyrun._check._replay._report import Report, report_on
from steadyrun._check._script import Script, ScriptError
from steadyrun._check._trace import Trace
from steadyrun._format import read_record
from steadyrun.errors import SteadyrunError

_UNWRITTEN_SECONDS = 15.0  # rows are written every second, but the replay may be slower
_COPY, _MAIN = "copy", "main"


@dataclass(frozen=True)
class Request:
    run: Path
    command: Sequence[str]
    step: int | None
    batch_file: Path | None
    will_debug: bool
    ignore: Sequence[str]
    scratch: Path | None
    timeout: float


class Replay:
    """It owns a scratch folder, which `close` deletes."""

    def __init__(self, request: Request, display: Display) -> None:
        self._request, self._display, self._past = request, display, Past(request.run)
        if request.step is not None:
            self._past.require(request.step)
        beside = request.run.resolve().parent  # that disk has room for a checkpoint
        scratch = request.scratch or Path(beside if os.access(beside, os.W_OK) else gettempdir())
        self._script = Script(request.command, scratch, 1, request.timeout, ReplayOrders)
        self._home, self._origin = self._script.home, 0

    def close(self) -> None:
        self._script.close()

    def report(self) -> Report:
        request, past = self._request, self._past
        if request.step is not None:
            report, trace = self._look(request.step)
        else:
            report, trace = self._default()
        step, attempt = report.step, read_record(self._home / _MAIN)["attempts"][-1]

        if not trace.findings[0].get("saw_modules") and (report.raised or not report.finite):
            eager = self._start("Looking inside", _MAIN, step, is_eager=True)
            report = report_on(step, past.before(step), trace, eager.findings)
        report.history = compare(
            past, trace, attempt, lambda: self._start("Once more", "again", step), request.ignore
        )
        report.from_step, report.rollback = self._origin, self._rollback(report)
        notes = (note for one in trace.findings.values() for note in one.get("warnings", ()))
        report.warnings = list(dict.fromkeys([*past.warnings, *notes]))
        if request.batch_file is not None and (saved := self._home / "batch").exists():
            paths.atomic_write(request.batch_file, saved.read_bytes())
            report.batch_file = str(request.batch_file)
        return report

    def debug(self, step: int, rank: int, terminal: BinaryIO) -> None:
        """After `report`, which has left a checkpoint just before the step."""
        orders = self._orders(step) | {"debugged_rank": rank}
        self._script.start(_MAIN, lambda _: None, terminal=terminal, **orders)

    def _default(self) -> tuple[Report, Trace]:
        past = self._past
        first, lasting = past.suspect(has_scaler=past.has_scaler()), past.suspect(has_scaler=True)
        found = self._search(first)
        if first != lasting and found and found[0].overflow:  # no checkpoint told of the scaler
            found = self._search(lasting)
        elif first != lasting and (lasting or past.has_diverged):
            past.warnings.append(
                f"The run recovered from this, and went wrong again by step "
                f"{lasting or past.reached}. To look there, pass --step."
            )
        if found is None and (flaws := past.flaws()):
            # A bad batch spoils the loss too, and an overflow only what comes of the gradients.
            found = self._look(max(flaws, key=lambda step: len(flaws[step])))
        if found is None:
            raise NoSuchStepError(
                f"The logged values and the weights of {past.run} are finite, as far as it has "
                "got. To look into a step all the same, such as that of a spike, pass --step N."
            )
        return found

    def _search(self, suspect: int | None) -> tuple[Report, Trace] | None:
        """The weights may have gone wrong before any row shows it, or with no row at all."""
        past = self._past
        guess = suspect or (past.furthest if past.was_cut_short else None)
        is_saved = past.reached <= max(past.checkpoints(), default=0) and not past.may_lack_rows
        if guess is None and is_saved:
            return None
        excused = sorted({key for keys in past.flaws().values() for key in keys})
        orders = {"searches": True, "recorded": max(past.rows, default=0), "excused": excused}
        if guess is None:
            orders |= {"halt_at": past.furthest, "seconds": _UNWRITTEN_SECONDS}
        self._begin_before(guess)
        trace = self._start("Searching", _MAIN, guess, **orders)
        stops = (
            halt["step"] for halt in trace.halts.values() if halt["why"] in ("found", "raised")
        )
        step = min(stops, default=guess if suspect or past.has_diverged else None)
        if step is None:
            return None
        return self._read(step, trace) if step == guess else self._look(step)

    def _look(self, step: int) -> tuple[Report, Trace]:
        self._begin_before(step)
        return self._read(step, self._start("Replaying", _MAIN, step))

    def _read(self, step: int, trace: Trace) -> tuple[Report, Trace]:
        if not any(one.get("is_whole") for one in trace.findings.values()):
            raise SteadyrunError(
                f"The script's last loop ended at step {trace.last}, before step {step}. Give the "
                "command that trained the run, with the same arguments."
            )
        return report_on(step, self._past.before(step), trace, trace.findings), trace

    def _begin_before(self, step: int | None) -> None:
        for story in (_COPY, _MAIN):
            self._script.forget(story)
        self._origin = self._past.copy(step or sys.maxsize, self._home / _COPY)

    def _orders(self, step: int | None) -> dict[str, Any]:
        orders: dict[str, object] = {"run": str(self._request.run.resolve())}
        if step is not None:
            orders |= {"target": step, "before": self._past.before(step), "halt_at": step}
        return orders

    def _start(self, stage: str, story: str, step: int | None, **more: Any) -> Trace:
        """A story that was begun goes on from its newest checkpoint, which is before the step."""
        orders, display, folder = self._orders(step) | more, self._display, self._home / story
        if not folder.exists():
            duplicate(self._home / _COPY, folder)
            if story == _MAIN and self._request.will_debug:
                orders["save_at"] = orders.get("before")
            if story == _MAIN and self._request.batch_file is not None:
                orders["batch_file"] = str(self._home / "batch")
        display.working(stage, None)
        try:
            trace = self._script.start(
                story, lambda t: display.working(stage, max(t.steps, default=None)), **orders
            )
        except ScriptError as error:
            error.output = error.output.replace(str(folder), str(self._request.run))
            raise
        for halt in trace.halts.values():
            if halt["why"] == "raised" and halt["step"] <= self._past.reached:
                raise SteadyrunError(
                    f"The script failed in step {halt['step']}, which the run got through.\n\n"
                    + halt["traceback"].rstrip()
                )
        display.done(stage, trace)
        return trace

    def _rollback(self, report: Report) -> str | None:
        """The command, if leaving out this step's batches is the repair."""
        is_late = report.diverged_at not in (None, report.step)
        can_go_back = any(step < report.step for step in self._past.checkpoints())
        if report.history.matches is False or report.overflow or is_late or not can_go_back:
            return None
        words = ["steadyrun", "rollback", str(self._request.run), "--skip", str(report.step)]
        return shlex.join(words)
