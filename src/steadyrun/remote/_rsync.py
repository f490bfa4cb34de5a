"""Calls of rsync over ssh in which every name is plain text, on both sides.

rsync expands wildcards in remote arguments even with `--secluded-args`, and versions before 3.2.4
pass them to the remote shell unquoted. So no name is an argument: the remote shell changes into
the quoted folder, and the names travel in a list.
"""

import os
import re
import shlex
import tempfile
from collections.abc import Iterable, Sequence

from steadyrun import shell
from steadyrun.paths._path import StrPath

_HOST = re.compile(r"(\w[\w.@-]*@)?(\w[\w.+-]*|\[[0-9A-Fa-f:.]+\])")


def check_host(host: str) -> None:
    """Refuse what ssh would take for an option, or rsync for a path or a daemon."""
    if not isinstance(host, str) or not _HOST.fullmatch(host):
        raise ValueError(
            f"{host!r} is not a host. Expected 'name' or 'user@name'; "
            "a port, key or jump host goes in ~/.ssh/config."
        )


def quote_folder(folder: str) -> str:
    """A remote folder as one word for the remote shell. Only a leading `~` keeps its meaning."""
    if home := re.fullmatch(r"(~[\w.-]*)(?:/(.*))?", folder, re.ASCII | re.DOTALL):
        return f"{home[1]}/{shlex.quote(home[2] or '.')}"
    return shlex.quote(folder if folder.startswith("/") else f"./{folder}")


def download(
    host: str, remote_dir: str, names: Iterable[str], local_dir: StrPath, options: Sequence[str]
) -> None:
    """Copy files and folders, named relative to `remote_dir`, to the same places in `local_dir`."""
    check_host(host)
    with tempfile.TemporaryDirectory() as scratch:
        listing = os.path.join(scratch, "names")
        with open(listing, "wb") as file:
            # Without "./", a name that starts with # or ; would be a comment.
            file.writelines(os.fsencode(f"./{name}\0") for name in names)
        shell.run(
            [
                "rsync",
                "--recursive",
                "--times",
                "--from0",
                f"--files-from={listing}",
                f"--rsync-path=cd {quote_folder(remote_dir)} && rsync",
                *options,
                f"{host}:.",
                os.path.join(os.path.abspath(local_dir), ""),
            ]
        )
