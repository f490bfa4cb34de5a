"""Find a checkpoint by its name, in a run or among other tools' files. This needs no torch."""

import numbers
import os
import re
from collections.abc import Iterator
from pathlib import Path

from steadyrun._format import is_run
from steadyrun.checkpoint._choice import open_checkpoint
from steadyrun.checkpoint._names import (
    contents_of,
    entries_in,
    is_checkpoint,
    latest,
    listing,
    matching,
)
from steadyrun.errors import DamagedCheckpointError


def find(folder: str | os.PathLike[str], which: str | int = "last") -> Path:
    """The path of one checkpoint in `folder`, which is a run or another tool's output.

    `which` is `"last"`, `"best"`, a step, a name or a glob. Numbers in names sort as numbers, and
    the latest match is taken. If there is none, `FileNotFoundError` lists what is there.

    >>> for name in ("epoch=1-step=900.ckpt", "epoch=2-step=1000.ckpt"):
    ...     Path(name).touch()
    >>> find(".").name
    'epoch=2-step=1000.ckpt'
    >>> find(".", 900).name
    'epoch=1-step=900.ckpt'
    """
    which = checked_choice(which)
    home = locate(Path(folder).expanduser(), which)
    return open_checkpoint(home, which).folder if is_series(home, which) else home


def find_last_version(
    folder: str | os.PathLike[str], prefix: str = "version_", cp: str | int | None = "last"
) -> int | None:
    """The highest N for which `folder/version_N` holds the checkpoint `cp` at any depth, or None.

    `cp` is what `find` takes; with None, the folder need hold nothing.

    >>> for number in (2, 10, 11):
    ...     Path(f"logs/version_{number}").mkdir(parents=True)
    >>> for number in (2, 10):
    ...     Path(f"logs/version_{number}/last.ckpt").touch()
    >>> find_last_version("logs"), find_last_version("logs", cp=None)
    (10, 11)
    """
    which = None if cp is None else checked_choice(cp)
    for number, version in _versions(Path(folder).expanduser(), prefix):
        if which is None or any(_holds(home, which) for home in _homes(version)):
            return number
    return None


def checked_choice(which: object) -> str | int:
    """`which`, with a step as an int however it was spelled."""
    if isinstance(which, numbers.Integral) and not isinstance(which, bool):
        which = int(which)  # NumPy's, as from a table of metrics
    if isinstance(which, bool) or not isinstance(which, str | int):
        raise TypeError(f"Expected 'last', 'best', a step, a name or a glob, not {which!r}")
    if which == "" or (isinstance(which, int) and which < 0):
        raise ValueError(f"Expected 'last', 'best', a step from 0, a name or a glob, not {which!r}")
    return int(which) if isinstance(which, str) and which.isdecimal() else which


def is_series(folder: Path, which: str | int) -> bool:
    """Whether `folder` is a run, whose manifests say which checkpoint `which` is."""
    by_manifest = isinstance(which, int) or which in ("last", "best")
    return by_manifest and folder.is_dir() and is_run(folder)


def locate(folder: Path, which: str | int) -> Path:
    """The checkpoint that `which` means, or the run that can tell."""
    if not folder.exists():
        raise FileNotFoundError(f"{folder} does not exist.")
    if folder.name == "checkpoints" and is_run(folder.parent):
        folder = folder.parent
    if is_series(folder, which):
        return folder
    entries = entries_in(folder)
    if matches := matching(entries, which):
        return latest(matches, which)
    if named := _spelled_out(folder, which):
        return named
    if which == "last" and is_checkpoint(folder):
        return folder
    if which == "last" and len(entries) == 1:
        return entries[0].path
    if entries:
        names = listing([entry.path for entry in entries], folder)
        raise FileNotFoundError(f"No checkpoint in {folder} matches {which!r}. There are: {names}.")
    return locate(_only_home(folder, which), which)


def _spelled_out(folder: Path, which: str | int) -> Path | None:
    """What a name spells out in full: a file with any suffix, or a path inside `folder`."""
    if isinstance(which, int) or which in ("last", "best"):
        return None
    name = Path(which)
    if name.is_absolute() or not name.parts or ".." in name.parts:
        return None
    for path in (folder / name, folder / "checkpoints" / name):
        if os.path.isfile(path) or (os.path.isdir(path) and is_checkpoint(path)):
            return path
    return None


def _only_home(folder: Path, which: str | int) -> Path:
    """Where to go on looking from a folder that has no checkpoints of its own."""
    if folder.is_file():
        raise FileNotFoundError(f"{folder} is one checkpoint. To pick {which!r}, give its folder.")
    if (number := find_last_version(folder, cp=which)) is not None:
        return dict(_versions(folder, "version_"))[number]
    homes = [home for home in _homes(folder) if home != folder]
    if len(homes) == 1:
        return homes[0]
    if not homes:
        contents = listing(sorted(folder.iterdir()), folder) or "nothing"
        raise FileNotFoundError(f"{folder} holds no checkpoints. It holds: {contents}.")
    shared = Path(os.path.commonpath(homes))
    if shared != folder:
        return shared
    raise FileNotFoundError(
        f"{folder} has checkpoints in several folders. Give one of: {listing(homes, folder)}."
    )


def _versions(folder: Path, prefix: str) -> list[tuple[int, Path]]:
    """Highest first."""
    pattern = re.compile(re.escape(prefix) + r"(\d+)")
    matches = (
        (pattern.fullmatch(path.name), path) for path in contents_of(folder) if path.is_dir()
    )
    return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)


def _homes(folder: Path) -> Iterator[Path]:
    """The runs and the folders with checkpoints, from `folder` down."""
    for name, subfolders, _ in os.walk(folder):
        home = Path(name)
        if is_run(home):
            subfolders.clear()
            yield home
            continue
        entries = entries_in(home)
        if entries or is_checkpoint(home):
            yield home
        taken = {entry.path.name for entry in entries}
        subfolders[:] = sorted(s for s in subfolders if s not in taken and not s.startswith("."))


def _holds(home: Path, which: str | int) -> bool:
    if not is_series(home, which):
        found = matching(entries_in(home), which) or _spelled_out(home, which)
        return bool(found) or (which == "last" and is_checkpoint(home))
    try:
        open_checkpoint(home, which)
    except (FileNotFoundError, DamagedCheckpointError) as error:
        return isinstance(error, DamagedCheckpointError)  # an older version must not stand in
    return True
