"""Making and claiming folders."""

import os
import re
from typing import overload

from steadyrun import dist
from steadyrun.dist import broadcast, srun_tasks
from steadyrun.errors import UsageError
from steadyrun.paths._path import Path, StrPath


def ensure_dir(path: StrPath) -> Path:
    """Make a folder and its parents if they are missing, and return it. Safe when ranks race.

    >>> ensure_dir("runs/digits").is_dir()
    True
    """
    folder = Path(os.path.expanduser(path))
    try:
        os.makedirs(folder, exist_ok=True)
    except FileExistsError as error:
        raise FileExistsError(
            error.errno, "Cannot make a folder where a file is; move it away", error.filename
        ) from None
    return folder


def ensure_parent(path: StrPath) -> Path:
    """Make the folder that will hold the file `path`, and return `path`.

    >>> ensure_parent("plots/loss.png").parent.is_dir()
    True
    """
    file = Path(os.path.expanduser(path))
    ensure_dir(file.parent)
    return file


@overload
def absolute(path: None) -> None: ...
@overload
def absolute(path: StrPath) -> Path: ...
def absolute(path: StrPath | None) -> Path | None:
    """The absolute path, with `~` expanded and symlinks left as they are. None stays None.

    >>> absolute("~/data") == Path.home() / "data", absolute(None)
    (True, None)
    """
    return None if path is None else Path(os.path.abspath(os.path.expanduser(path)))


def new_version(root: StrPath) -> Path:
    """Claim a fresh folder `root/version_N`, numbered after the highest one there.

    Jobs that start together get different folders. In a job of several ranks, every rank must
    call it: rank 0 claims the folder and tells the others, joining the process group if need be.

    >>> [new_version("runs").name for _ in range(2)]
    ['version_0', 'version_1']
    """
    if dist.get_world_size() == 1:
        return _claim_version(root)
    if not dist.is_initialized():
        if "RANK" not in os.environ and not srun_tasks():
            raise UsageError(
                "This rank was not started by torchrun or srun, so it cannot ask rank 0 for the "
                "folder yet. Lightning's own launcher does that: call new_version in setup(), "
                "when the process group exists, or start the script with torchrun."
            )
        dist.init()
    outcome: Path | OSError | None = None
    if dist.is_main_process():
        try:
            outcome = _claim_version(root)
        except OSError as error:
            outcome = error  # the others are waiting, so they must hear of it too
    outcome = broadcast(outcome)
    if isinstance(outcome, OSError):
        raise outcome
    return Path(str(outcome))


def _claim_version(root: StrPath) -> Path:
    parent = ensure_dir(root)
    matches = (re.fullmatch(r"version_([0-9]+)", name) for name in os.listdir(parent))
    number = max((int(match[1]) for match in matches if match), default=-1)
    while True:
        number += 1
        folder = parent / f"version_{number}"
        try:
            folder.mkdir()  # atomic, on NFS too
        except FileExistsError:
            continue
        return folder
