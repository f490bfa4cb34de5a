"""What the names of checkpoints say about them, and which comes last. This needs no torch."""

import fnmatch
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from steadyrun._format import STEP_FOLDER, is_our_checkpoint
from steadyrun.checkpoint._foreign._best import recorded_best
from steadyrun.checkpoint._foreign._layout import SHARD, is_checkpoint_folder, is_ema
from steadyrun.errors import ChoiceError

_SUFFIX = re.compile(r"\.(ckpt|pt|pth|pth\.tar|pt\.tar|bin|safetensors)$", re.IGNORECASE)
_NUMBERED_FOLDER = re.compile(r"(checkpoint|ckpt|global_step|step|epoch|iter)[-_=]?\d+")
_COMPANION = re.compile(
    # `opt-125m` and `opt-1.3b` are models.
    r"\.|tmp|opt(?![-_][\d.]+[mb])(im(izer)?)?[-_.\d]|scheduler|scaler|rng_state|training_args"
)
_STEP = re.compile(
    r"(?<![a-z])(?:steps?|iter(?:ation)?s?|it|s)[-_=]?(\d+(?:(?:\.\d+)?[km](?![a-z]))?)"
)
_MULTIPLES = {"k": 1000, "m": 1_000_000}
_EPOCH = re.compile(r"(?<![a-z])(?:epochs?|ep|(?<!\d)e)[-_=]?(\d+)")
_BARE_NUMBER = re.compile(
    r"(?:^|(?<!\de)(?<!rank)(?<!seed)(?<!fold)[-_]|(?:ckpt|checkpoint|model)\.?)(\d+)(?=$|[-_])"
)
_COPY = re.compile(r"-v(\d+)$")  # what Lightning adds when a name is taken
_LISTED = 20


class Entry(NamedTuple):
    """A checkpoint, and what its name says. A number that it does not give is -1."""

    path: Path
    stem: str
    words: frozenset[str]
    step: int
    epoch: int
    copy: int


def is_checkpoint(path: Path) -> bool:
    return path.is_file() or is_our_checkpoint(path) or is_checkpoint_folder(path)


def contents_of(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.is_dir() else []


def entries_in(folder: Path) -> list[Entry]:
    """The checkpoints in `folder` and `folder/checkpoints`, in order of their numbers."""
    paths = contents_of(folder) + contents_of(folder / "checkpoints")
    if paths and is_checkpoint(folder):  # its files are its parts, but a trainer may add folders
        paths = [path for path in paths if path.is_dir() or path.suffix in (".ckpt", ".pth")]
    entries = [_parse(path) for path in paths if _is_entry(path)]
    return sorted(entries, key=lambda entry: (entry.step, entry.epoch, entry.copy))


def _is_entry(path: Path) -> bool:
    if _COMPANION.match(path.name) or SHARD.search(path.name):
        return False
    if not path.is_dir():
        return bool(_SUFFIX.search(path.name)) and path.is_file()
    if STEP_FOLDER.fullmatch(path.name):  # without a manifest it is debris
        return is_checkpoint(path)
    if _SUFFIX.search(path.name) or _NUMBERED_FOLDER.fullmatch(path.name):
        return True
    is_parent = path.name == "checkpoints" or path.name.startswith("version_")
    return not is_parent and os.access(path, os.R_OK | os.X_OK) and is_checkpoint(path)


def _parse(path: Path) -> Entry:
    stem = _SUFFIX.sub("", path.name)
    text = _COPY.sub("", stem.lower())
    step, epoch, copy = _STEP.search(text), _EPOCH.search(text), _COPY.search(stem)
    if not step and not epoch:
        step = [None, *_BARE_NUMBER.finditer(text)][-1]
    numbers = (_number(match[1]) if match else -1 for match in (step, epoch, copy))
    return Entry(path, stem, frozenset(re.findall("[a-z]+", text)), *numbers)


def _number(text: str) -> int:
    """As in `1500` or `1.5k`."""
    return int(text) if text.isdecimal() else round(float(text[:-1]) * _MULTIPLES[text[-1]])


def matching(entries: list[Entry], which: str | int) -> list[Entry]:
    if isinstance(which, int):
        return [entry for entry in entries if entry.step == which]
    if which == "best" and (best := recorded_best([entry.path for entry in entries])):
        return [entry for entry in entries if entry.path in best]
    if which in ("last", "best"):
        words = {"last", "latest"} if which == "last" else {"best"}
        return (
            [entry for entry in entries if _COPY.sub("", entry.stem) == which]
            or [entry for entry in entries if words & entry.words]
            or (_final(entries) if which == "last" else [])
        )
    return [entry for entry in entries if which in (entry.path.name, entry.stem)] or [
        entry
        for entry in entries
        if fnmatch.fnmatchcase(entry.path.name, which) or fnmatch.fnmatchcase(entry.stem, which)
    ]


def _final(entries: list[Entry]) -> list[Entry]:
    """A `model_final` comes after every checkpoint that has a number."""
    numbered = [entry for entry in entries if max(entry.step, entry.epoch) >= 0]
    return [e for e in entries if "final" in e.words and e not in numbered] or numbered


def latest(entries: list[Entry], which: str | int) -> Path:
    by_epoch = all(entry.epoch >= 0 for entry in entries)

    def rank(entry: Entry) -> tuple[int, ...]:
        numbers = (entry.epoch, entry.step) if by_epoch else (entry.step, entry.epoch)
        return *numbers, entry.copy, "best" not in entry.words, not is_ema(entry.stem)

    top = max(map(rank, entries))
    leaders = [entry.path for entry in entries if rank(entry) == top]
    if len(leaders) > 1:
        folder = Path(os.path.commonpath(leaders))
        raise ChoiceError(
            f"In {folder}, {which!r} could be any of {listing(leaders, folder)}. Give its name."
        )
    return leaders[0]


def listing(paths: Sequence[Path], folder: Path) -> str:
    names = ", ".join(os.path.relpath(path, folder) for path in paths[-_LISTED:])
    return names + (f" and {len(paths) - _LISTED} more" if len(paths) > _LISTED else "")
