"""A run at `host:path`. The other side needs rsync and a shell, and no steadyrun."""

from __future__ import annotations

import calendar
import os
import posixpath
import re
import shlex
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from steadyrun._store import _rsync
from steadyrun._store._rsync import rsync_copy
from steadyrun._store._store import TRANSIT, TURN, Advance, Conflict, Stat, Store, folders_above

# Modes follow the umask, whatever they are at the source.
_MODES = ["--omit-dir-times", "--chmod=ugo=rwX"]
_OPTIONS = ["--ignore-times", *_MODES]
# With %b in it, rsync prints the line when the file has moved, and not before.
_OPTIONS += ["--out-format=%i %l %b"]
_MOVED = re.compile(r"[<>]f\S* +(\d+) ")
# rsync 3 groups a size's digits as the locale does, and openrsync leaves a size of 0 blank.
_LISTED = re.compile(r"([^d])\S{9} +([\d,.]*) (\d+/\d+/\d+ \d+:\d+:\d+) (.*)")
_NAMES_A_COMMAND = 200


class SshStore(Store):
    def __init__(self, host: str, folder: str) -> None:
        _rsync.check_host(host)
        self.address = f"{host}:{folder}"
        self._host, self._folder = host, folder

    def files(self) -> dict[str, Stat]:
        return self.stat(["."])

    def stat(self, names: Sequence[str]) -> dict[str, Stat]:
        found = {}
        for line in _rsync.listing(self._host, self._folder, names):
            if match := _LISTED.fullmatch(line):
                kind, size, modified, name = match.groups()
                seconds = calendar.timegm(time.strptime(modified, "%Y/%m/%d %H:%M:%S"))
                found[_unescape(name)] = Stat(_number(size), seconds, kind == "-")
        return found

    def get(self, names: Sequence[str], local: Path, advance: Advance) -> None:
        self._copy("from", names, local, advance)

    def put(self, names: Sequence[str], local: Path, advance: Advance) -> None:
        self._copy("to", names, local, advance)

    def version(self, name: str) -> str | None:
        if not self.stat([name]):  # the folder may be missing too
            return None
        return self._run(f"cksum < {shlex.quote(f'./{name}')}")[-1]

    def write(self, name: str, source: Path, replacing: str | None) -> str:
        staged = f"{TRANSIT}/{uuid.uuid4().hex}"
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, TRANSIT).mkdir()
            Path(scratch, staged).symlink_to(source.absolute())
            rsync_copy("to", self._host, self._folder, [staged], scratch, [*_MODES, "--copy-links"])
        target, folders = shlex.quote(f"./{name}"), next(_batches(folders_above([name])))
        is_expected = f'test "$(cksum 2>&- < {target})" = {shlex.quote(replacing or "")}'
        replace = f"mkdir -p {folders} && mv -f {staged} {target} && sync {folders}"
        answer = self._run(
            f"sync {staged} && new=$(cksum < {staged}) && exec 9>>{TURN} && {{ flock 9 || :; }} && "
            f'if {is_expected}; then {replace} && echo "$new"; else rm {staged} && echo no; fi'
        )[-1]
        if answer == "no":
            raise Conflict(name)
        return answer

    def sync(self, names: Sequence[str]) -> None:
        # rsync's own --fsync is newer than many clusters' rsync, and leaves the folders out.
        for words in _batches([*names, *folders_above(names)]):
            self._run(f"sync {words}")

    def delete(self, names: Sequence[str]) -> None:
        for words in _batches(names):
            self._run(f"rm -f {words}")
        for words in _batches({posixpath.dirname(name) for name in names} - {""}):
            self._run(f"{{ rmdir {words} || true; }}")

    def now(self) -> float:
        return float(self._run("date +%s")[-1])

    def _copy(
        self, way: Literal["from", "to"], names: Sequence[str], local: Path, advance: Advance
    ) -> None:
        if names:  # of which a live run may delete any, at any moment
            ends = self._host, self._folder, names, local
            rsync_copy(way, *ends, _OPTIONS, _watcher(advance), missing_ok=True)

    def _run(self, script: str) -> list[str]:
        return _rsync.run_there(self._host, self._folder, script)


def _watcher(advance: Advance) -> Callable[[str], None]:
    def watch(line: str) -> None:
        if match := _MOVED.match(line):
            advance(int(match[1]))

    return watch


def _batches(names: Iterable[str]) -> Iterator[str]:
    words = [f"./{name}" for name in names]
    for start in range(0, len(words), _NAMES_A_COMMAND):
        yield shlex.join(words[start : start + _NAMES_A_COMMAND])


def _number(size: str) -> int:
    return int(re.sub(r"\D", "", size) or 0)


def _unescape(name: str) -> str:
    r"""rsync lists a byte that it cannot print as \#ooo."""
    raw = re.sub(rb"\\#([0-3][0-7]{2})", lambda m: bytes([int(m[1], 8)]), os.fsencode(name))
    return os.fsdecode(raw)
