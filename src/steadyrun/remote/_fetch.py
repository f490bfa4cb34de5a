"""Pull one file or checkpoint from another machine."""

import os
import tempfile
from pathlib import PurePath, PurePosixPath

from steadyrun._store import SshStore, check_host, rsync_copy
from steadyrun.errors import CommandError
from steadyrun.paths import Path, StrPath, absolute, ensure_dir, sync_dir, sync_file


def fetch(path: StrPath, remote_dir: StrPath, local_dir: StrPath, host: str) -> Path:
    """Copy the file or folder `host:remote_dir/path` to `local_dir/path`, and return the copy.

    `path` is relative, or an absolute path inside either folder. Every name is plain text, never a
    pattern or an option; only a leading `~` in a folder means home. Symlinks are followed, and
    what is already there is not sent again. A transfer that fails raises `CommandError` and
    changes no file. A checkpoint's manifest arrives last, so a partial copy never looks complete.

    It needs rsync on both machines. `host` is `name` or `user@name`, and ssh is set up as usual,
    by `~/.ssh/config` or the variable RSYNC_RSH.

    >>> fetch("digits/checkpoints/step-00000200", "~/runs", "runs", "cluster")  # doctest: +SKIP
    >>> fetch("../notes.txt", "/scratch/runs", "runs", "cluster")
    Traceback (most recent call last):
    ValueError: The path '../notes.txt' must name something inside '/scratch/runs', without '..'.
    """
    check_host(host)
    remote, local = os.fspath(remote_dir), absolute(local_dir)
    name = _relative(path, remote, local)
    with tempfile.TemporaryDirectory(prefix=".fetch-", dir=ensure_dir(local)) as staging:
        # By content: a file can change, or be damaged here, and keep its size and time.
        options = ["--copy-links", "--checksum", f"--compare-dest={local}"]
        try:
            rsync_copy("from", host, remote, [name], staging, options)
            # Nothing comes if our copy is the same, or if openrsync passes over a missing name.
            if not Path(staging, name).exists() and not SshStore(host, remote).stat([name]):
                raise CommandError("There is no such file or folder.")
        except CommandError as error:
            raise CommandError(f"Cannot fetch {name!r} from {host}:{remote}. {error}") from None
        _publish(Path(staging), local)
    return local / name


def _relative(path: StrPath, remote: str, local: Path) -> str:
    name = PurePosixPath(PurePath(path).as_posix())
    roots = [root for root in (local.as_posix(), remote) if name.is_relative_to(root)]
    if PurePath(path).is_absolute() and roots:
        name = name.relative_to(max(roots, key=len))
    if name.is_absolute() or not name.parts or ".." in name.parts or "\0" in str(name):
        raise ValueError(
            f"The path {os.fspath(path)!r} must name something inside {remote!r}, without '..'."
        )
    return str(name)


def _publish(staging: Path, local: Path) -> None:
    """Move everything into place: each folder after its subfolders, and its manifest last."""
    for staged, _, names in os.walk(staging, topdown=False):
        folder = ensure_dir(local / Path(staged).relative_to(staging))
        for name in sorted(names, key=lambda name: name == "manifest.json"):
            sync_file(Path(staged, name))
            os.replace(Path(staged, name), folder / name)
        sync_dir(folder)
