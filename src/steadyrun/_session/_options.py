"""`Run`'s arguments, checked before anything is touched."""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadyrun import config, paths, timing
from steadyrun._folder import refuse_address
from steadyrun._format import is_run
from steadyrun._nested import Tree
from steadyrun._numbers import whole_number
from steadyrun._secrets import hide, hide_in_tracebacks, hide_settings
from steadyrun.errors import UsageError
from steadyrun.metrics import Best, Sink
from steadyrun.schedule import FrequencyScheduler

_DIR_VARIABLE = "STEADYRUN_DIR"
_replaced: dict[str, Path] = {}  # for each value of the variable, the folder that it stands in for
_MIRROR_VARIABLE, _POINT_VARIABLE = "STEADYRUN_MIRROR", "STEADYRUN_SWEEP_POINT"
_mirrored: dict[str, Path] = {}  # for each value of that variable, the folder that has used it


@dataclass(frozen=True)
class Cadence:
    """When to save. Exactly one field is set."""

    steps: int | None = None
    seconds: float | None = None
    schedule: FrequencyScheduler | None = None

    @classmethod
    def parse(cls, save_every: object) -> Cadence:
        if isinstance(save_every, FrequencyScheduler):
            return cls(schedule=save_every)
        if isinstance(save_every, numbers.Real) and save_every % 1 == 0:
            return cls(steps=count("save_every", save_every, 1))
        if isinstance(save_every, numbers.Real) or str(save_every).replace(".", "").isdecimal():
            raise ValueError(
                f"save_every={save_every!r} could be steps or seconds. Give a whole number of "
                f"steps, such as 200, or a duration with its unit, such as '{save_every}s'."
            )
        return cls(seconds=duration("save_every", save_every))

    def is_due_at(self, step: int) -> bool:
        if self.schedule is not None:
            return step <= self.schedule.last_step and self.schedule(step)
        return self.steps is not None and step % self.steps == 0


@dataclass(frozen=True)
class Options:
    dir: Path
    config: Tree
    seed: int | None
    cadence: Cadence
    keep: int
    best: Best | None
    allow_change: list[str]
    time_limit: float | None
    fork_from: Path | None
    log_to: list[Sink]
    watchdog: float | None
    data_mesh: object = None
    mirror: str | None = field(default=None, repr=False)  # it may hold a password
    heeds_slurm: bool = True  # whether the job's time limit stops the run
    may_roll_back: bool = True  # whether run.rollback() takes effect
    is_rehearsal: bool = False  # nothing of it may reach the user's files or services

    @property
    def is_redirected(self) -> bool:
        """The folder is not the script's choice, as in a sweep, whose points share all others."""
        return bool(os.environ.get(_DIR_VARIABLE))


def duration(name: str, value: Any) -> float:
    try:
        seconds = timing.parse_duration(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} needs a duration: {error}") from None
    if seconds < 0:
        raise ValueError(f"{name} must not be negative, but is {value!r}.")
    return seconds


def count(name: str, value: object, minimum: int) -> int | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # 1e5 in a config
    return None if value is None else whole_number(name, value, minimum)


def plain_config(settings: object) -> Tree:
    """A copy without secrets. What the script does to its config later is no change."""
    plain = {} if settings is None else config.to_plain(settings)
    if not isinstance(plain, dict):
        raise TypeError(
            "config must be a mapping, dataclass, argparse Namespace or OmegaConf object, not a "
            f"{type(settings).__name__}. To read a file, pass sr.config.load(path)."
        )
    hidden = hide_settings(plain)
    hide_in_tracebacks()
    return hidden


def patterns(allow_change: str | Iterable[str]) -> list[str]:
    if isinstance(allow_change, str):
        return [allow_change]
    names = list(allow_change) if isinstance(allow_change, Iterable) else [allow_change]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"allow_change={allow_change!r} is not understood. List dotted names or globs, such as "
            "['optim.lr', 'log.*']."
        )
    return names


def run_folder(given: Path) -> Path:
    """`given`, unless a sweep or a check has named another folder."""
    replacement = os.environ.get(_DIR_VARIABLE)
    if not replacement:
        return given
    refuse_address(replacement, f"Set {_MIRROR_VARIABLE} to it, instead of {_DIR_VARIABLE}.")
    if (first := _replaced.setdefault(replacement, given)) != given:
        raise UsageError(
            f"{_DIR_VARIABLE}={replacement} would replace both {first} and {given}, and two runs "
            f"cannot share a folder. Start one run a process; or take the variable yourself, with "
            f"root = os.environ.pop('{_DIR_VARIABLE}', ...), and put the runs under it."
        )
    return Path(paths.absolute(replacement))


def mirror_address(mirror: object) -> str | None:
    """With a folder's path made absolute, since the script may change its directory."""
    if mirror is None or mirror == "":
        return None
    if not isinstance(mirror, str | os.PathLike):
        raise TypeError(f"mirror is an address or a folder, not a {type(mirror).__name__}.")
    text = os.fspath(mirror)
    if re.match(r"(s3|gc?s|az|abfs):/(?!/)", text):
        raise ValueError(
            f"mirror={hide(text)!r} has lost a slash, as it does in a Path. Pass it as text."
        )
    is_address = isinstance(mirror, str) and re.match(r"[^/]+:", text)
    return text if is_address else str(paths.absolute(text))


def run_mirror(given: str | None, folder: Path) -> str | None:
    """`given`, unless the variable names another. Each point of a sweep gets a place beneath it."""
    address = mirror_address(os.environ.get(_MIRROR_VARIABLE))
    if address is not None:
        first = _mirrored.get(address, folder)
        if first != folder and is_run(first):  # the second would resume the first
            raise UsageError(
                f"{_MIRROR_VARIABLE} would be the mirror of both {first} and {folder}, and two "
                "runs cannot share one. Start one run a process; or take the variable yourself, "
                f"with root = os.environ.pop('{_MIRROR_VARIABLE}'), and put the mirrors under it."
            )
        _mirrored[address] = folder
    if (address := address or given) and (point := os.environ.get(_POINT_VARIABLE)):
        return f"{address.rstrip('/')}{'/' * (not address.endswith(':'))}{point}"
    return address
