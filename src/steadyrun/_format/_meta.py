"""What a run's checkpoint says about the run, beside the state. docs/format.md describes it."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import msgspec
import xxhash

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Seed = Annotated[int, msgspec.Meta(ge=0)]
Ending = Literal["limit", "finish", "break"]


class Mark(msgspec.Struct, frozen=True):
    """What a checkpoint knows of metrics.jsonl."""

    size: Count = 0  # of the file's settled part
    hash: str = xxhash.xxh3_128_hexdigest(b"")  # likewise
    # The lines after that part: the newest row, and any that could not be written yet.
    tail: Annotated[str, msgspec.Meta(pattern=r"\A[\x00-\x7f]*\Z")] = ""


class Score(msgspec.Struct, frozen=True):
    """The best value of a metric, and its step."""

    mode: Literal["min", "max"]
    key: str
    value: float
    step: Count


class Seeding(msgspec.Struct, frozen=True):
    seed: Seed  # the run's
    given: Seed | None  # as `seed=`
    entry: Seed  # for the code before the first loop


class Phase(msgspec.Struct, frozen=True, kw_only=True):
    """One loop of the script: a `run.steps`, or a `run.epochs` with those inside it."""

    first_step: Count  # the steps that came before it
    # The first epoch's number and the stride, if the loop is `run.epochs`.
    numbering: tuple[int, int] | None = None
    limits: dict[str, int | None]  # `epochs` and `steps`
    settings: dict[str, Any]  # of its loader
    # For `run.epochs`: the dataset length and batch size of each loader that was built before it.
    loaders: list[tuple[int, int | None]] = []
    seed: Seed  # for its order and its steps
    script_seed: Seed | None = None  # what the script set inside the block, before this loop
    # Each rank's share of the data, unless that is its own number.
    shares: list[Count] | None = None
    by_rank: bool = False  # batches and seeds go by rank all the same, as in format 1
    threads: Count | None = None  # torch's, if it has `microbatches`
    ended_by: Ending | None = None
    best_step: Count | None = None  # as it ended, once another has begun
    # Settings that were allowed to change after it had ended, and their values as text.
    waived: dict[str, str] = {}


class Sum(msgspec.Struct, frozen=True):
    """A metric's values over an epoch: how many, and floats whose exact sum is theirs."""

    count: Count
    parts: list[float]


class Meta(msgspec.Struct, frozen=True, kw_only=True):
    step: Count
    epoch: Count  # how many the last phase has completed
    epoch_steps: Count | None  # taken in the epoch under way; None if nobody counted
    phases: Annotated[list[Phase], msgspec.Meta(min_length=1)]
    finishing: bool  # some ranks have asked to finish, so the next step is the last
    world_size: Count
    kinds: dict[str, str]
    kinds_after: dict[str, str] | None = None  # of a save after the loop
    config: dict[Any, Any]
    seeding: Seeding
    keep: Count
    kept: bool
    metrics: Mark
    epoch_sums: dict[str, Sum] | None  # None if nobody counted
    best: Score | None
    earlier_bests: list[Score] = []  # by keys that the run has been given before
    best_logged: str | None

    @property
    def earlier_steps(self) -> list[int]:
        """Those whose checkpoints a resume from this one passes, or may be asked for on its way."""
        steps = {step for phase in self.phases for step in (phase.first_step, phase.best_step)}
        return sorted(step for step in steps if step and step != self.step)


def as_plain(value: Any) -> Any:
    """A record as dicts and lists. Unlike `msgspec.to_builtins`, it leaves users' values alone."""
    if isinstance(value, msgspec.Struct):
        return {name: as_plain(field) for name, field in msgspec.structs.asdict(value).items()}
    if type(value) is dict:
        return {key: as_plain(item) for key, item in value.items()}
    return [as_plain(item) for item in value] if type(value) is list else value
