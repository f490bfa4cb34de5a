"""What a run's checkpoint says about the run, beside the state. docs/format.md describes it."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import msgspec
import xxhash

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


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


class Meta(msgspec.Struct, frozen=True, kw_only=True):
    step: Count
    epoch: Count
    world_size: Count
    kinds: dict[str, str]
    config: dict[Any, Any]
    settings: dict[str, Any]
    limits: dict[str, Any]
    finished_early: bool
    finishing: bool
    keep: Count
    kept: bool
    metrics: Mark
    best: Score | None
    best_logged: str | None


def as_plain(value: Any) -> Any:
    """A record as dicts and lists. Unlike `msgspec.to_builtins`, it leaves users' values alone."""
    if isinstance(value, msgspec.Struct):
        return {name: as_plain(field) for name, field in msgspec.structs.asdict(value).items()}
    return [as_plain(item) for item in value] if type(value) is list else value
