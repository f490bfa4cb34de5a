"""Where one loop of the script stands: its step, its epoch, and its place in the data."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from steadyrun._data import Feed, Step
from steadyrun._format import Ending, Phase
from steadyrun._tracking import Wrapper
from steadyrun.dist import Layout


@dataclass(frozen=True)
class Data:
    """What `run.steps` reads."""

    loader: Any
    accumulate: int | None = None
    sharded: bool = False
    microbatches: int | None = None
    length: int | None = field(init=False)  # of its dataset, which a script may change by epoch

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", dataset_length(self.loader))


def dataset_length(loader: Any) -> int | None:
    with suppress(Exception):  # it has none, or is half built
        return len(loader.dataset)
    return None


@dataclass(frozen=True)
class Plan:
    """A loop as the script asks for it. With `numbers`, it is `run.epochs`, and has passes."""

    epochs: int | None = None
    steps: int | None = None
    data: Data | None = None
    numbers: range | None = None
    # A trainer counts in its own way and ends the loop itself, so these two only describe it.
    its_limits: dict[str, int | None] | None = None
    its_steps: int | None = None
    has_its_bar: bool = False  # two would draw over each other

    @property
    def limits(self) -> dict[str, int | None]:
        return self.its_limits or {"epochs": self.epochs, "steps": self.steps}

    @property
    def is_a_trainers(self) -> bool:
        return self.its_limits is not None

    @property
    def numbering(self) -> tuple[int, int] | None:
        return None if self.numbers is None else (self.numbers.start, self.numbers.step)


class Loop:
    def __init__(
        self, plan: Plan, number: int, first_step: int, seed: int, script_seed: int | None
    ) -> None:
        self.plan, self.number, self.first_step = plan, number, first_step
        self.seed, self._script_seed = seed, script_seed
        self.is_nested = plan.numbers is not None
        self.step = first_step  # in progress, or else completed; it counts through all phases
        self.epochs_done = 0
        self.epoch_steps: int | None = 0  # taken in the epoch under way, if that is known
        self.index: int | None = 0  # of the current step within its epoch, likewise
        self.current: Step | None = None
        self.last_epoch: int | None = None  # that of the last step, if the loop has epochs
        self.ended_by: Ending | None = None
        self.data: Data | None = None
        self.feed: Feed | None = None
        self.turned_to: tuple[Data, int] | None = None  # the newest other data, and in which epoch
        self.settings: dict[str, Any] = {}  # of the data, once there has been any
        self.loaders: list[tuple[int, int | None]] = []  # see `Phase`
        self.layout = Layout()
        self.threads: int | None = None
        self.wrappers: list[Wrapper] = []
        self.meets = False  # all ranks are likely to wait for each other after this step
        self.is_open = True
        self.is_announced = self.has_begun = False  # in run.json; by the script's first request
        self.in_epoch = False  # between the begin and the end of a nested epoch
        self.has_pass = False  # and its inner loop has been entered
        self.pass_has_begun = False
        # A rollback has gone to an earlier epoch, and the script has yet to come out of this one.
        self.is_abandoned = False
        self.cap: int | None = None
        self._batches: Iterator[Step] | None = None

    def as_phase(self) -> Phase:
        shares = list(self.layout.shares)
        return Phase(
            first_step=self.first_step,
            numbering=self.plan.numbering,
            limits=self.plan.limits,
            settings=self.settings,
            loaders=self.loaders,
            seed=self.seed,
            script_seed=self._script_seed,
            shares=None if shares == list(range(len(shares))) else shares,
            by_rank=self.layout.by_rank,
            threads=self.threads,
            ended_by=self.ended_by,
        )

    @property
    def microbatches(self) -> int | None:
        return self.settings.get("microbatches")

    @property
    def visible_step(self) -> int:
        """When the code before an inner loop runs again, it sees the step that it saw then."""
        if self.current is None and self.in_epoch and not self.has_pass:
            return self.step - (self.epoch_steps or 0)
        return self.step

    def news(self, *, had_finished: bool) -> str:
        """For the line that says where a rerun stands. If it was cut off, a phase may follow."""
        if self.ended_by == "break":
            return (
                " The loop is finished already: `break` ended it. To go on, raise epochs= or "
                "steps=, or start a new folder with fork_from."
            )
        return f" The {'run' if had_finished else 'loop'} is finished already." * self.is_over

    @property
    def epoch(self) -> int:
        """As the script numbers it: the one in progress, or else the next."""
        if self.current is not None:
            return self.current.epoch
        start, stride = self.plan.numbering or (0, 1)
        return start + stride * self.epochs_done

    @property
    def is_at_limit(self) -> bool:
        """Whether no step follows the current one."""
        plan, ends_epoch = self.plan, self.in_epoch and self.current and self.current.epoch_end
        if plan.steps is not None and self.step - self.first_step >= plan.steps:
            return True
        return plan.epochs is not None and self.epochs_done + bool(ends_epoch) >= plan.epochs

    @property
    def is_over(self) -> bool:
        return self.ended_by is not None or self.is_at_limit

    def total(self) -> int | None:
        """The step at which it will end, as far as that can be told."""
        plan, feed = self.plan, self.feed
        limits = [self.first_step + n for n in (plan.steps, plan.its_steps) if n is not None]
        if self.is_over:
            return self.step
        if self.is_nested and plan.epochs is not None:
            if (each := self.length_of_pass()) is not None:
                began = self.step - (self.epoch_steps or 0)
                limits.append(began + each * (plan.epochs - self.epochs_done))
        elif (
            feed and plan.epochs is not None and (left := feed.steps_left(plan.epochs)) is not None
        ):
            limits.append(self.step + left)
        return min(limits, default=None)

    def length_of_pass(self) -> int | None:
        if self.feed is None:
            return self.cap
        whole = self.feed.steps_per_epoch
        return whole if whole is None or self.cap is None else min(whole, self.cap)

    def length(self) -> int | None:
        """The steps of the whole of a flat loop, wherever it stands."""
        plan, each = self.plan, self.length_of_pass()
        if plan.epochs is None or each is None:
            return plan.steps if plan.epochs is None else None
        return min(each * plan.epochs, each * plan.epochs if plan.steps is None else plan.steps)

    def read(self, data: Data, feed: Feed | None, cap: int | None) -> None:
        """Take the steps from `feed`; in a nested loop, at most `cap` in this epoch."""
        if self.feed is not None and self.feed is not feed:
            if feed is not None:
                feed.follow(self.feed)
            self.feed.close()
        self.data, self.feed, self.cap, self.has_pass = data, feed, cap, self.is_nested
        facts = feed.facts if feed else {"dataset_length": None, "batch_size": None}
        self.settings = {"accumulate": data.accumulate or 1, **facts}
        if data.microbatches is not None:
            self.settings["microbatches"] = data.microbatches

    def advance(self) -> Step | None:
        """Take the next step of the loop, or in a nested one, of this epoch."""
        if self.is_nested and self.cap is not None and (self.epoch_steps or 0) >= self.cap:
            return None
        step = self._read() if self.feed else self._number()
        if step is not None:
            self.step, self.current = self.step + 1, step
            self.last_epoch = step.epoch if self.feed or self.is_nested else None
            self.index = 0 if step.epoch_start else self.epoch_steps
            self.epoch_steps = None if self.index is None else self.index + 1
            if self.is_nested:
                step.epoch_end |= self.epoch_steps == self.cap
            elif self.feed and step.epoch_end:
                self.epochs_done, self.epoch_steps = self.epochs_done + 1, 0
        return step

    def _number(self) -> Step:
        is_last = self.step + 1 - self.first_step == self.plan.steps
        return Step(self.step + 1, self.epoch, self.epoch_steps == 0, is_last)

    def _read(self) -> Step | None:
        feed = self.feed
        while feed and (self._batches or (feed.epoch == self.epoch and not self.is_at_limit)):
            self._batches = self._batches or feed.batches()
            if (step := next(self._batches, None)) is not None:
                feed.commit(step)
                self._batches = None if step.epoch_end else self._batches
                return step
            self._batches = None
            feed.end_epoch()  # the data has shrunk to less than was read already
            if not self.is_nested:
                self.epochs_done, self.epoch_steps = self.epochs_done + 1, 0
        return None

    def end_epoch(self) -> None:
        """In a nested loop. The data's epoch ends too, however much of it was read."""
        if self.in_epoch:
            self._batches = None
            if self.feed is not None and self.feed.epoch == self.epoch:
                self.feed.end_epoch()
            self.epochs_done, self.epoch_steps = self.epochs_done + 1, 0
            self.in_epoch = self.has_pass = self.pass_has_begun = False

    def take_own_step(self) -> None:
        """For an epoch with no step left open: its work must be saved under a number."""
        self.step += 1
        self.current = Step(None, self.epoch, self.epoch_steps == 0, True)

    def take_back_step(self) -> None:
        self.step -= self.current is not None
        self.current, self.in_epoch = None, False
        self.close()

    def start_over(self) -> bool:
        """For a rollback: be as on entry, loaders too. False if they cannot be put back."""
        feed, self.feed, self.data, self._batches = self.feed, None, None, None
        self.current, self.ended_by, self.is_abandoned = None, None, False
        self.in_epoch = self.has_pass = self.pass_has_begun = False
        return feed is None or feed.rewind()

    def release(self) -> None:
        """Let go of the loaders, and end their workers."""
        feed, self.feed, self.data, self._batches = self.feed, None, None, None
        self.plan, self.turned_to = replace(self.plan, data=None), None
        if feed is not None:
            feed.close()

    def close(self) -> None:
        self.is_open = False
        self.release()
        while self.wrappers:
            self.wrappers.pop().close()
