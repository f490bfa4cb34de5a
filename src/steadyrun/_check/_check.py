"""The experiment: run the script left alone, then killed and resumed, and judge what differs."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from glob import escape
from itertools import cycle
from pathlib import Path
from typing import Any, Protocol

from steadyrun._check import _advice, _compare, _plan, _untracked
from steadyrun._check._compare import Difference
from steadyrun._check._result import Result, Verdict
from steadyrun._check._script import Script, ScriptError
from steadyrun._check._trace import Trace

# A metric with such a word in its name is excused, once it has been seen to differ from itself.
_MEASURES_THE_MACHINE = re.compile(
    r"(?<![a-z])((wall|run)?time|secs?|seconds|ms|per_s|elapsed|duration|eta|throughput|speed|fps"
    r"|mfu|tflops|mem|memory)(?![a-z])|/s$"
)
# A GPU's memory figures repeat when left alone, and differ only after a resume, which resets the
# peak and the allocator's cache. Such a name must end in the memory or its unit: not `memory_loss`.
_MEASURES_MEMORY = re.compile(
    r"(?<![a-z])(mem|memory|vram)([\W_]*(alloc|allocated|reserved|used|peak|max|[kmg]i?b|bytes))*\W*$"
)

_CAUSES_BY_COUNT = {
    "not asked": "Each rank takes a batch of its own. Pass microbatches= to run.steps.",
    "batch": "The loader depends on the process count. Build the same one on any count.",
    "metric": "Log what comes from the batches inside the loop over sr.accumulate. If it is logged "
    "there, the model may be built otherwise on another count.",
    "tracked": "Something depends on the rank or the process count: a rate or schedule, state that "
    "the loop over sr.accumulate adds to, or under FSDP2 a sum over shards, as in torch's own "
    "clip_grad_norm_. Use sr.optim.clip_grad_norm_.",
    "end": "The loop's length depends on the process count.",
}


@dataclass(frozen=True)
class Settings:
    steps: int | None
    seconds: float | None
    timeout: float
    scratch: Path | None
    loop: int
    ignore: Sequence[str]
    ranks: Sequence[int] = ()  # process counts that must all give the same bits


class Display(Protocol):
    def working(self, stage: str, step: int | None) -> None: ...

    def done(self, stage: str, trace: Trace) -> None: ...


def check_script(command: Sequence[str], settings: Settings, display: Display) -> Result:
    script = Script(command, settings.scratch, settings.loop, settings.timeout)

    def start(stage: str, story: str, **limits: Any) -> Trace:
        display.working(stage, None)
        limits.setdefault("ranks", next(iter(settings.ranks), None))
        trace = script.start(
            story, lambda trace: display.working(stage, max(trace.steps, default=None)), **limits
        )
        display.done(stage, trace)
        if story != "killed":
            script.forget(story)
        return trace

    with closing(script):
        try:
            reference = start("Left alone", "alone", steps=settings.steps, seconds=settings.seconds)
            return _Experiment(start, reference, settings).run()
        except ScriptError as error:
            summary, causes = _advice.for_failure(error, settings.loop, resumed=False)
            return Result("failed", summary, causes=causes, output=error.output)


class _Experiment:
    def __init__(self, start: Callable[..., Trace], reference: Trace, settings: Settings) -> None:
        self._start = partial(start, finish_at=reference.cuts)
        self._reference, self._settings = reference, settings
        self._fresh: list[Trace] = []  # other starts from the beginning
        self._resumed: list[Trace] = []
        self._excused: set[str] = set()  # metrics of time or memory
        self._covered = _plan.covered(reference)
        # A loop that ended by itself is given the chance to go on, which would be a difference.
        self._end = reference.last + self._covered.whole_loop

    @property
    def _ignore(self) -> list[str]:
        return [*self._settings.ignore, *map(escape, self._excused)]

    def run(self) -> Result:
        reference = self._reference
        ends = [step for step in reference.steps if reference.ends_epoch(step)]
        kills = _plan.kills(reference.origin + 1, reference.last_sound, ends, reference.phase_ends)
        if not kills and reference.ending == "rollback":
            return Result("failed", "The script rolls back its first step, so nothing is compared.")
        if not kills:
            taken = "one step" if reference.steps else "no step"
            return Result("failed", f"The loop took {taken}, and a check needs at least 2.")

        limits = [{"save_at": kill.checkpoint, "halt_at": kill.killed_after} for kill in kills]
        limits.append({"halt_at": self._end})
        self._add_fresh(self._start("Killed", "killed", **limits[0]))
        if result := self._by_chance():
            return result
        counts = self._settings.ranks
        for ranks in counts[1:]:
            if result := self._by_count(ranks):
                return result
        turns = cycle([*counts[1:], *counts[:1]] or [None])
        for kill, limit in zip(kills, limits[1:], strict=True):
            self._covered.kills.append(kill)
            stage = "Resumed, killed" if "save_at" in limit else "Resumed"
            try:
                trace = self._start(stage, "killed", ranks=next(turns), **limit)
            except ScriptError as error:
                summary, causes = _advice.for_failure(error, self._settings.loop, resumed=True)
                return self._result("failed", summary, causes=causes, output=error.output)
            if trace.origin != kill.checkpoint:
                return self._started_over(trace, kill.checkpoint)
            self._resumed.append(trace)
            self._excuse(trace, _MEASURES_MEMORY)
            if result := self._by_resuming(trace):
                return result
        return self._when_all_agrees()

    def _add_fresh(self, trace: Trace) -> None:
        self._fresh.append(trace)
        self._excuse(trace, _MEASURES_THE_MACHINE, _MEASURES_MEMORY)

    def _excuse(self, trace: Trace, *patterns: re.Pattern[str]) -> None:
        for name in _compare.ever(self._reference, [trace], "metric"):
            if any(pattern.search(name.lower()) for pattern in patterns):
                self._excused.add(name)

    def _by_chance(self) -> Result | None:
        trace = self._fresh[-1]
        if not (differences := _compare.first(self._reference, trace, self._ignore)):
            return None
        causes = _advice.for_chance(self._reference, trace, differences, self._ignore)
        summary = "This script differs from itself even when left alone."
        return self._result("nondeterministic", summary, differences, causes=causes)

    def _by_count(self, ranks: int) -> Result | None:
        stage, counts = f"On {ranks} rank{'s' * (ranks > 1)}", (self._settings.ranks[0], ranks)
        trace = self._start(stage, "count", ranks=ranks, halt_at=self._end)
        self._excuse(trace, _MEASURES_THE_MACHINE, _MEASURES_MEMORY)
        if not (differences := _compare.first(self._reference, trace, self._ignore)):
            return None
        is_asked = all(moment[0]["microbatches"] for moment in self._reference.steps.values())
        cause = _CAUSES_BY_COUNT[differences[0].kind if is_asked else "not asked"]
        summary = "This script gives other bits on {} and on {} processes.".format(*counts)
        return self._result("inexact", summary, differences, causes=[cause])

    def _by_resuming(self, trace: Trace) -> Result | None:
        reference = self._reference
        if _compare.first(reference, trace, self._ignore) and len(self._fresh) == 1:
            # Only a second uninterrupted run can show that the kill is to blame.
            self._add_fresh(self._start("Left alone again", "again", halt_at=self._end))
            if result := self._by_chance():
                return result
        if not (differences := _compare.first(reference, trace, self._ignore)):
            return None
        losses = _untracked.losses(reference, self._fresh, self._resumed, self._ignore)
        causes = _advice.for_resume(reference, trace, differences[0], losses, self._ignore)
        summary = (
            "Some state is not tracked: the script repeats itself when left alone, but not when "
            f"resumed from step {trace.origin}."
        )
        return self._result("inexact", summary, differences, causes=causes)

    def _started_over(self, trace: Trace, checkpoint: int) -> Result:
        summary = f"The rerun went on from step {trace.origin}, not from step {checkpoint}."
        cause = "Does the script delete its run's folder, or open its Runs in a changing order?"
        return self._result("inexact", summary, causes=[cause])

    def _when_all_agrees(self) -> Result:
        reference = self._reference
        losses = _untracked.losses(reference, self._fresh, self._resumed, self._ignore)
        if vital := [loss for loss in losses if loss.kind in _untracked.VITAL]:
            summary = (
                "Some state is not tracked, and a resume loses it. Batches, metrics and tracked "
                f"objects still agree up to step {reference.last}."
            )
            differences = sorted((loss.difference for loss in vital), key=lambda d: d.step)
            return self._result("inexact", summary, differences, causes=_advice.for_losses(vital))

        result = self._result("exact", "Killed and resumed, this script gives the same bits.")
        if counts := self._settings.ranks:
            *others, last = map(str, counts)
            on = f"On {', '.join(others)} and {last} processes, and across resumes between them"
            result.summary = f"{on}, this script gives the same bits."
            result.not_covered.append("variables that are not tracked (check without --ranks)")
        if losses:
            names = _advice.listing(loss.name for loss in losses)
            result.warnings.append(
                f"Not restored by a resume: {names}. Nothing that was compared depended on that "
                "in these steps. Track whatever matters later."
            )
        if idle := _untracked.idle(reference, self._ignore):
            names = _advice.listing(f"{name} ({kind})" for name, kind in idle.items())
            result.warnings.append(
                f"Not passed to run.track, and unchanged in these steps: {names}. Track whatever "
                "changes later."
            )
        return result

    def _result(
        self, verdict: Verdict, summary: str, differences: Sequence[Difference] = (), **more: Any
    ) -> Result:
        done = self._covered
        for names in (done.metrics, done.tracked):
            names[:] = [name for name in names if not _compare.is_ignored(name, self._ignore)]
        result = Result(verdict, summary, covered=done, warnings=self._warnings(), **more)
        result.not_covered = _plan.gaps(self._reference, done)
        if self._settings.ignore:
            result.not_covered.append(f"{', '.join(self._settings.ignore)} (ignored)")
        if self._excused:
            result.not_covered.append(f"{_advice.listing(sorted(self._excused))} (time or memory)")
        if differences:
            first = result.difference = differences[0]
            others = (d.name for d in differences if d.step == first.step and d.name != first.name)
            result.also = list(dict.fromkeys(others))
        return result

    def _warnings(self) -> list[str]:
        found = []
        one, other = (trace.opened[-1]["asked"] for trace in (self._reference, self._fresh[0]))
        if one != other:
            found.append(
                f"Each start asks for a new folder ({one}, then {other}), so outside this check a "
                "rerun starts over. Give sr.Run a fixed folder, or set STEADYRUN_DIR."
            )
        return found
