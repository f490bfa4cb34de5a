"""Start the user's command under orders, wait until it holds still, and kill it."""

from __future__ import annotations

import math
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from steadyrun._check._family import Family
from steadyrun._check._orders import Orders
from steadyrun._check._trace import Trace
from steadyrun._folder import process_identity

_POLL, _LOOK = 0.02, 0.5  # seconds between reading the events, and between listing processes
_GRACE = 2.0  # seconds for the other ranks to halt, once one has done so alone
_TAIL_LINES, _TAIL_BYTES = 25, 64 * 1024
# When a rank fails, torchrun adds a page about itself.
_LAUNCHERS_REPORT = re.compile(r"^[EW]\d{4} .*torch/distributed/elastic/multiprocessing", re.M)
_TORCHRUN = ["-m", "torch.distributed.run", "--no-python", "--local-addr=127.0.0.1"]
_TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
_QUIET = {"STEADYRUN_NO_REQUEUE": "1", "WANDB_MODE": "disabled", "PYTHONUNBUFFERED": "1"}


class ScriptError(Exception):
    """The command ended or stood still before it got where it should."""

    def __init__(self, what: str, trace: Trace, output: str, *, status: int | None) -> None:
        super().__init__(what)
        self.trace, self.output = trace, output
        self.hung, self.crashed = status is None, bool(status)


class Script:
    """A command and its scratch folders, which `close` deletes."""

    def __init__(
        self,
        command: Sequence[str],
        scratch: Path | None,
        loop: int,
        timeout: float,
        kind: type[Orders] = Orders,
    ) -> None:
        self._command, self._loop, self._timeout, self._kind = command, loop, timeout, kind
        prefix = f".steadyrun-{kind.command}-"
        self.home = Path(tempfile.mkdtemp(prefix=prefix, dir=scratch)).absolute()
        self._scratch = self.home if scratch else Path(self.home.name)
        self.starts = 0

    def start(
        self,
        story: str,
        on_step: Callable[[Trace], None],
        ranks: int | None = None,
        terminal: BinaryIO | None = None,
        **limits: Any,
    ) -> Trace:
        """With `ranks`, torchrun starts that many of the command.

        With a `terminal`, it writes there and reads our input, and may take as long as it likes.
        """
        command, limits["joined"] = self._command, ranks is not None
        if ranks is not None:
            command = [sys.executable, *_TORCHRUN, f"--nproc-per-node={ranks}", *command]
        self.starts += 1
        mailbox = self.home / f"start-{self.starts}"
        mailbox.mkdir()
        trace, log = Trace(mailbox), mailbox / "output"
        orders = self._kind(
            str(mailbox), process_identity(), str(self._scratch), story, self._loop, **limits
        )
        env = {**os.environ, **_QUIET, **orders.as_environment()}
        try:
            with open(log, "ab") as output:
                family = Family(command, env, terminal or output, reads=terminal is not None)
            try:
                status = self._follow(
                    family, trace, on_step, math.inf if terminal else self._timeout
                )
            finally:
                family.kill()
                trace.update()
                self._learn_scratch(trace)
            if not (trace.has_halted or trace.is_cut_short):
                what = _describe(status, self._timeout)
                raise ScriptError(what, trace, _tail(log), status=status)
        finally:
            shutil.rmtree(mailbox, ignore_errors=True)
        return trace

    def forget(self, story: str) -> None:
        """Delete a story's checkpoints, to make room for the next one's."""
        if self._scratch.is_absolute():
            shutil.rmtree(self._scratch / story, ignore_errors=True)

    def close(self) -> None:
        for folder in (self._scratch, self.home):
            if folder.is_absolute():
                shutil.rmtree(folder, ignore_errors=True)

    def _follow(
        self, family: Family, trace: Trace, on_step: Callable[[Trace], None], timeout: float
    ) -> int | None:
        """Wait until it halts, ends or hangs, and return its exit status if it has one."""
        heard = looked = time.monotonic()
        while True:
            status, now = family.status, time.monotonic()
            if trace.update():
                heard = now
                on_step(trace)
            if trace.has_halted or status is not None:
                return status
            if trace.is_cut_short and now - heard >= _GRACE:
                return None
            if now - looked >= _LOOK:
                looked = now
                family.look()
            if now - heard >= timeout:
                family.send(signal.SIGURG)  # the probe prints where it stands
                time.sleep(_LOOK)
                return None
            time.sleep(_POLL)

    def _learn_scratch(self, trace: Trace) -> None:
        if trace.opened and not self._scratch.is_absolute():
            self._scratch = Path(trace.opened[0]["scratch"]).parent / self.home.name


def _describe(status: int | None, timeout: float) -> str:
    if status is None:
        return f"was given up after {timeout:g} s without progress"
    if status >= 0:
        return f"exited with status {status}"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-status).name}"
    return f"was killed by signal {-status}"


def _tail(log: Path) -> str:
    with open(log, "rb") as stream:
        stream.seek(max(log.stat().st_size - _TAIL_BYTES, 0))
        text = stream.read().decode(errors="replace")
    own = _LAUNCHERS_REPORT.split(text, maxsplit=1)[0]
    return "\n".join((own if "Traceback" in own else text).rstrip().splitlines()[-_TAIL_LINES:])
