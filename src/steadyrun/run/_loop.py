"""The loop: hand out steps, and between them report, save and stop."""

from __future__ import annotations

import time
from collections.abc import Generator
from contextlib import ExitStack, closing
from itertools import count
from typing import Any

from steadyrun import console, seeding
from steadyrun.data._feed import Feed, Step
from steadyrun.data._source import Context
from steadyrun.errors import Stopped
from steadyrun.run import _ddp
from steadyrun.run._agreement import Agreement, Wishes
from steadyrun.run._attempt import Attempt
from steadyrun.run._progress import Progress, Replay
from steadyrun.run._registry import DATA, DDP
from steadyrun.run._resume import Resume
from steadyrun.run._signals import INTERRUPT, TIME_LIMIT
from steadyrun.run._watchdog import Watchdog

_MOST_PENDING_STEPS = 500  # bounds the memory that logged values take


class Loop:
    def __init__(
        self,
        attempt: Attempt,
        loader: Any,
        wishes: Wishes,
        *,
        epochs: int | None,
        steps: int | None,
        accumulate: int | None,
        sharded: bool,
    ) -> None:
        self._attempt, self._epochs, self._steps = attempt, epochs, steps
        seed, team, device = attempt.options.seed, attempt.team, attempt.device
        context = Context(seed, team, device, sharded, attempt.registry.holds, self._replaying)
        self._feed = None if loader is None else Feed(loader, accumulate, context)
        facts = self._feed.facts if self._feed else {"dataset_length": None, "batch_size": None}
        self._settings = {"seed": seed, "accumulate": accumulate or 1, **facts}
        self._limits = {"epochs": epochs, "steps": steps}
        self._wishes = wishes  # the user's calls fill it in
        self._agreement = Agreement(team)
        self._replay = Replay()
        self._watchdog = Watchdog(attempt.options.watchdog)
        self._wrappers: list[_ddp.Wrapper] = []
        self._progress: Progress | None = None
        self._saved_step = 0
        self._next_report = self._next_save = 0.0

        self.current: Step | None = None  # while the user's code runs
        self.meets = False  # all ranks are likely to wait for each other after this step
        self.finished_early = False
        self.is_complete = False
        self.stopped_by: str | None = None

    @property
    def epoch(self) -> int:
        if self.current is not None:
            return self.current.epoch
        return self._feed.epoch if self._feed else 0

    @property
    def is_last_step(self) -> bool:
        return self._wishes.finish or self.finished_early or self._is_at_limit()

    def prepare(self, resume: Resume) -> None:
        attempt = self._attempt
        resume.check_settings(self._settings, self._limits)
        resume.objects()
        if attempt.team.size > 1:
            self._wrappers = _ddp.wrappers_of(attempt.registry.parameters())
        resume.loop(self._feed, self._wrappers)
        self._saved_step = attempt.step
        if resume.meta is not None and resume.meta["finished_early"]:
            self.finished_early = not _extends(self._limits, resume.meta["limits"])
        with attempt.registry.snapshot(self._own_state()):
            pass  # state that cannot be stored fails here, before the first step
        resume.settle(attempt.step if self.is_last_step else self._total())
        if resume.meta is not None:
            over = " The run is finished already." if self.is_last_step else ""
            console.info("Resumed %s from step %d.%s", attempt.dir, attempt.step, over)

    def run(self) -> Generator[Any, None, None]:
        attempt, team = self._attempt, self._attempt.team
        seed, first_step = attempt.options.seed, attempt.step
        with ExitStack() as cleanup:
            cleanup.callback(self.close)
            steps = cleanup.enter_context(closing(self._source()))
            self._begin()
            over = self.is_last_step
            while not over and (step := next(steps, None)) is not None:
                attempt.step += 1
                self.current = step
                seeding.reseed(
                    seeding.derive(seed, "step", attempt.step, team.rank), attempt.device
                )
                try:
                    yield step.payload
                except GeneratorExit:
                    attempt.step -= 1  # half done, and so are its metrics
                    attempt.reporter.pending.values.pop(attempt.step + 1, None)
                    raise
                finally:
                    self.current = None
                over = self._between_steps(step.epoch_end)
                del step
            self._watchdog.close()
            self._agreement.drain()
            if self._saved_step != attempt.step:
                self._save(kept=False)
            attempt.saver.wait(last=True)
            summary = self._progress.summary() if self._progress else ""
        self.is_complete = True
        # What follows the loop draws the same numbers, however the run got here.
        seeding.reseed(seeding.derive(seed, "after", attempt.step, team.rank), attempt.device)
        if attempt.step > first_step:
            attempt.reporter.check_best_was_logged()
            console.info("%s", f"Finished at step {attempt.step}. {summary}".rstrip())

    def close(self) -> None:
        self._attempt.signals.in_loop = False
        for part in (self._watchdog, self._progress, self._feed, *self._wrappers):
            if part is not None:
                part.close()
        self._wrappers = []

    def _source(self) -> Generator[Step, None, None]:
        if self._feed is not None:
            return self._feed.steps(self._epochs)
        return (Step(n, 0, n == 1, n == self._steps) for n in count(self._attempt.step + 1))

    def _begin(self) -> None:
        attempt = self._attempt
        attempt.signals.in_loop = True
        if reasons := [
            reason for reason in attempt.team.exchange(attempt.signals.received) if reason
        ]:
            self._stop(reasons[0])
        if attempt.folder is not None and not self.is_last_step:
            self._progress = Progress(attempt.step, self._total(), attempt.folder.note)
        self._next_save = time.monotonic() + (attempt.options.cadence.seconds or 0)
        self._watchdog.feed()

    def _between_steps(self, epoch_end: bool) -> bool:
        """Do what is due, and say whether the run is over."""
        attempt, best = self._attempt, self._attempt.reporter.best
        self._watchdog.feed()
        for wrapper in self._wrappers:
            wrapper.after_step()
        wishes = self._own_wishes()
        at_limit = self._is_at_limit()
        scheduled = at_limit or attempt.options.cadence.is_due_at(attempt.step)
        urgent = wishes.stop or wishes.save or wishes.finish or wishes.best_count
        meets = scheduled or self.meets or (epoch_end and best is not None)
        self.meets = False
        self._add_leaders(wishes)
        agreed = self._agreement.decide(wishes, wait=bool(urgent or meets))

        if agreed.halt:
            attempt.saver.wait()
        if best is not None and agreed.best_count:
            attempt.reporter.best_was_logged = True
            agreed.save |= best.offer(agreed.best_total / agreed.best_count, attempt.step)
        self.finished_early = agreed.finish and not at_limit
        if scheduled or agreed.save or agreed.finish or agreed.stop:
            self._save(kept=agreed.keep)
        elif agreed.report:
            self._report()
        if agreed.stop:
            self._stop(agreed.stop)
        return at_limit or agreed.finish

    def _own_wishes(self) -> Wishes:
        attempt, best = self._attempt, self._attempt.reporter.best
        asked = self._wishes
        wishes = Wishes(attempt.signals.received, asked.save, asked.keep, asked.finish)
        asked.save = asked.keep = asked.finish = False
        wishes.halt = attempt.saver.fatal is not None
        wishes.report = len(attempt.reporter.pending.values) >= _MOST_PENDING_STEPS
        if best is not None and (values := attempt.reporter.pending.now(attempt.step, best.key)):
            wishes.best_total, wishes.best_count = sum(values), len(values)
        return wishes

    def _add_leaders(self, wishes: Wishes) -> None:
        """Whatever depends on the time, since the ranks' clocks differ."""
        if self._progress is None:
            return
        attempt, now = self._attempt, time.monotonic()
        if attempt.deadline is not None and now >= attempt.deadline and not self._is_at_limit():
            wishes.stop = wishes.stop or TIME_LIMIT
        if attempt.options.cadence.seconds is not None and now >= self._next_save:
            wishes.save, self._next_save = True, now + attempt.options.cadence.seconds
        if now >= self._next_report:
            wishes.report, self._next_report = True, now + self._progress.interval

    def _report(self) -> None:
        rows = self._attempt.reporter.flush()
        if self._progress is not None:
            epoch = self._feed.epoch - (not self._feed.is_mid_epoch) if self._feed else None
            self._progress.show(self._attempt.step, epoch, rows)

    def _save(self, *, kept: bool) -> None:
        attempt = self._attempt
        self._report()
        meta = {
            "step": attempt.step,
            "epoch": self.epoch,
            "world_size": attempt.team.size,
            "kinds": attempt.registry.kinds(),
            "config": attempt.options.config,
            "settings": self._settings,
            "limits": self._limits,
            "finished_early": self.finished_early,
            "kept": kept,
            **attempt.reporter.meta(),
        }
        with attempt.registry.snapshot(self._own_state()) as snapshot:
            attempt.saver.save(snapshot, meta, attempt.reporter.sync)
        self._saved_step = attempt.step
        self._next_save = time.monotonic() + (attempt.options.cadence.seconds or 0)
        self._watchdog.feed()

    def _own_state(self) -> dict[str, Any]:
        return {DATA: self._feed and self._feed.state(), DDP: [w.state() for w in self._wrappers]}

    def _stop(self, reason: str) -> None:
        self._watchdog.close()
        self._attempt.saver.wait(last=True)
        self.stopped_by = reason
        step = self._attempt.step
        console.info("Stopped by %s at step %d. Run the same command to go on.", reason, step)
        raise KeyboardInterrupt if reason == INTERRUPT else Stopped(reason)

    def _replaying(self, what: str, done: int, total: int) -> None:
        self._replay.show(what, done, total)
        self._watchdog.feed()
        if self._attempt.team.size == 1 and (reason := self._attempt.signals.received):
            self._stop(reason)

    def _is_at_limit(self) -> bool:
        if self._steps is not None and self._attempt.step >= self._steps:
            return True
        return (
            self._feed is not None and self._epochs is not None and self._feed.epoch >= self._epochs
        )

    def _total(self) -> int | None:
        limits = [self._steps]
        if self._feed is not None and self._epochs is not None:
            left = self._feed.steps_left(self._epochs)
            limits.append(None if left is None else self._attempt.step + left)
        return min((limit for limit in limits if limit is not None), default=None)


def _extends(now: dict[str, Any], then: dict[str, Any]) -> bool:
    return any(old is not None and (now[k] is None or now[k] > old) for k, old in then.items())
