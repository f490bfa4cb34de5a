"""The loop: hand out steps, and between them report, save and stop."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import ExitStack, closing
from itertools import count
from typing import Any

from steadyrun import console, seeding
from steadyrun._data import Context, Feed, Step, in_bursts
from steadyrun._format import Meta
from steadyrun._session._agreement import Agreement, Wishes
from steadyrun._session._attempt import Attempt
from steadyrun._session._progress import Progress, Replay
from steadyrun._session._resume import Resume
from steadyrun._session._signals import INTERRUPT
from steadyrun._session._timetable import Timetable
from steadyrun._session._watchdog import Watchdog
from steadyrun._tracking import DATA, DDP, Wrapper, wrappers_of
from steadyrun.errors import Stopped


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
        self._wrappers: list[Wrapper] = []
        self._progress: Progress | None = None  # these two on the leader
        self._timetable: Timetable | None = None
        self._saved_step, self._is_kept = 0, False
        self._final_state: dict[str, Any] | None = None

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
        """The same on every rank: one cannot know yet whether the others call finish() too."""
        asked = self._wishes.finish and (self._attempt.team.size == 1 or self.current is None)
        agreed = self.current is not None and self._agreement.must_finish()
        return asked or agreed or self.finished_early or self._is_at_limit()

    def prepare(self, resume: Resume) -> None:
        attempt = self._attempt
        resume.check_settings(self._settings, self._limits)
        if attempt.team.size > 1:
            trained = attempt.registry.trained_parameters().values()
            self._wrappers = wrappers_of(attempt.registry.modules(), trained)
            resume.buckets(self._wrappers)
        resume.objects()
        resume.position(self._feed)
        self._saved_step = attempt.step
        if (meta := resume.meta) is not None:
            self._agreement.finishing, self._is_kept = meta.finishing, meta.kept
            self.finished_early = meta.finished_early and not self._reopens(meta)
        with attempt.registry.snapshot(self._own_state()):
            pass  # state that cannot be stored fails here, before the first step
        has_steps = not self.is_last_step
        resume.settle(self._total() if has_steps else attempt.step, has_steps=has_steps)
        if resume.meta is not None:
            over = "" if has_steps else " The run is finished already."
            console.info("Resumed %s from step %d.%s", attempt.dir, attempt.step, over)

    def _reopens(self, meta: Meta) -> bool:
        """Whether a run that finish() ended has been given more to do."""
        then, now = meta.limits, self._limits
        if set(then.values()) == {None}:  # its end can only have come from its config
            return bool(self._attempt.changes_since(meta))
        return any(old is not None and (now[k] is None or now[k] > old) for k, old in then.items())

    def run(self) -> Generator[Any, None, None]:
        attempt, team = self._attempt, self._attempt.team
        seed, first_step = attempt.options.seed, attempt.step
        with ExitStack() as cleanup:
            cleanup.callback(self.close)
            steps = cleanup.enter_context(closing(self._source()))
            self._begin()
            over = self.is_last_step
            seeds = in_bursts(
                seeding.derive(seed, "step", n, team.rank) for n in count(first_step + 1)
            )
            while not over and (step := next(steps, None)) is not None:
                attempt.step += 1
                self.current = step
                seeding.reseed(next(seeds), attempt.device)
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
            self._final_state = self._own_state()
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

    def save_again(self, *, keep: bool) -> None:
        """After the loop: replace the last checkpoint with the state as it is now."""
        self._save(kept=keep or self._is_kept)
        self._attempt.saver.wait(last=True)

    def close(self) -> None:
        self._attempt.signals.in_loop = False
        for part in (self._watchdog, self._progress, self._feed, *self._wrappers):
            if part is not None:
                part.close()
        self._wrappers, self._progress = [], None

    def _source(self) -> Generator[Step, None, None]:
        if self._feed is not None:
            return self._steps_of(self._feed)
        return (Step(n, 0, n == 1, n == self._steps) for n in count(self._attempt.step + 1))

    def _steps_of(self, feed: Feed) -> Generator[Step, None, None]:
        while self._epochs is None or feed.epoch < self._epochs:
            epoch = feed.epoch
            for step in feed.batches():
                feed.commit(step)
                yield step
                del step
            if feed.epoch == epoch:
                feed.end_epoch()  # the data has shrunk to less than was read already

    def _begin(self) -> None:
        attempt = self._attempt
        attempt.signals.in_loop = True
        if reasons := [
            reason for reason in attempt.team.exchange(attempt.signals.received) if reason
        ]:
            self._stop(reasons[0])
        if attempt.folder is not None and not self.is_last_step:
            self._progress = Progress(attempt.step, self._total(), attempt.folder.note)
            cadence, interval = attempt.options.cadence, self._progress.interval
            self._timetable = Timetable(cadence, attempt.deadline, interval)
        self._watchdog.feed()

    def _between_steps(self, epoch_end: bool) -> bool:
        """Do what is due, and say whether the run is over."""
        attempt, best, wishes = self._attempt, self._attempt.reporter.best, self._wishes
        self._watchdog.feed()
        for wrapper in self._wrappers:
            wrapper.after_step()
        at_limit = self._is_at_limit()
        scheduled = at_limit or attempt.options.cadence.is_due_at(attempt.step)
        meets = scheduled or self.meets or (epoch_end and best is not None)
        self.meets = False

        wishes.stop = attempt.signals.received
        wishes.failed = attempt.saver.fatal is not None
        if best is not None:
            wishes.failed |= best.step in attempt.saver.unsaved
            values = attempt.reporter.pending.now(attempt.step, best.key)
            wishes.best_total, wishes.best_count = sum(values), len(values)
        wait = bool(meets or wishes.stop or wishes.save or wishes.best_count)
        if self._timetable is not None:
            self._timetable.add_to(wishes, attempt.step, at_limit=at_limit)
        agreed = self._agreement.decide(wishes.take(), wait=wait)

        if agreed.failed:
            self._await_the_last_save()
        if best is not None and agreed.best_count:
            attempt.reporter.best_was_logged = True
            agreed.save |= best.offer(agreed.best_total / agreed.best_count, attempt.step)
        self.finished_early = agreed.finish and not at_limit
        if scheduled or agreed.save or agreed.finish or agreed.stop:
            self._save(kept=agreed.keep)
            self._watchdog.feed()
        elif agreed.report:
            self._report(wait=attempt.device.type != "cuda")  # or the GPU's queue would run dry
        if agreed.stop:
            self._stop(agreed.stop)
        return at_limit or agreed.finish

    def _report(self, *, wait: bool) -> None:
        rows = self._attempt.reporter.flush(wait=wait)
        if self._progress is not None:
            epoch = self._feed.epoch - (not self._feed.is_mid_epoch) if self._feed else None
            self._progress.show(self._attempt.step, epoch, rows)

    def _await_the_last_save(self) -> None:
        saver, best = self._attempt.saver, self._attempt.reporter.best
        saver.wait()
        if best is not None and best.step in saver.unsaved:
            best.load(saver.best)  # so that a later step can be the best one that has a checkpoint

    def _save(self, *, kept: bool) -> None:
        attempt = self._attempt
        self._report(wait=True)
        self._await_the_last_save()
        meta = Meta(
            step=attempt.step,
            epoch=self.epoch,
            world_size=attempt.team.size,
            kinds=attempt.registry.kinds(),
            config=attempt.options.config,
            settings=self._settings,
            limits=self._limits,
            finished_early=self.finished_early,
            finishing=self._agreement.finishing,
            keep=attempt.options.keep,
            kept=kept,
            **attempt.reporter.meta(),
        )
        with attempt.registry.snapshot(self._own_state()) as snapshot:
            attempt.saver.save(snapshot, meta, attempt.reporter.sync)
        self._saved_step, self._is_kept = attempt.step, kept
        if self._timetable is not None:
            self._timetable.note_save()

    def _own_state(self) -> dict[str, Any]:
        if self._final_state is not None:
            return self._final_state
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
