"""What it means for a point that its command has ended."""

from __future__ import annotations

import re
import signal
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from steadyrun._secrets import hide
from steadyrun._sweep import _processes, _state
from steadyrun.errors import Stopped

_TAIL = 65536  # bytes of output that are searched for the error
_LONGEST_ERROR = 500
_EXCEPTION = re.compile(r"(?:\[rank\d+\]: )?(?:\w+\.)*(\w*(?:Error|Exception)(?:: .*)?)")
_UNKNOWN_KEY = re.compile(r"(?<=UnknownKeyError: ).*|The config has no key '.*")


class Verdict(NamedTuple):
    status: str
    error: str | None = None
    unknown_key: bool = False
    interrupted: bool = False  # by something outside the script, so another try gets further


def judge(folder: Path, code: int, before: _state.Mark | None, start: int, asked: bool) -> Verdict:
    """`before` is the run's mark, and `start` the size of the output, from before the command.

    `asked` says whether the command was asked to stop.
    """
    after = _state.mark(folder)
    if code == 0 and (after[0] == "finished" if after else not asked):
        return Verdict("finished")
    run = _state.summary_or_none(folder) if after != before else None
    if run and run.error:
        return _failure(f"{run.error.get('type')}: {run.error.get('message')}")
    # torchrun exits with 1 after an orderly stop, so the run has a say too.
    reason = run.attempts[-1].get("reason") if run and run.attempts else None
    stopped = str(reason).startswith(("SIG", "time limit", "rollback")) or code == Stopped().code
    number = -code if code < 0 else code - 128  # the latter is how a shell or srun reports one
    if stopped or asked or number in _processes.stop_signals():
        return Verdict("killed" if run and run.status == "killed" else "stopped", interrupted=True)
    if code == 0 and after and after[0] == "stopped":
        return Verdict("stopped", "The script ended before its run did, as after a `break`.")

    if number in signal.valid_signals():
        return Verdict("failed", f"The command was killed by signal {_signal_name(number)}.")
    output = _tail(folder / _state.OUTPUT, start)
    return _failure(output if _UNKNOWN_KEY.search(output) else _last_error(output, code))


def _failure(said: str) -> Verdict:
    said = hide(said)  # before it is cut short, perhaps within a secret
    found = _UNKNOWN_KEY.search(said)
    line = " ".join((found[0] if found else said).split())
    return Verdict(
        "failed", line[:_LONGEST_ERROR] + "..." * (len(line) > _LONGEST_ERROR), bool(found)
    )


def _signal_name(number: int) -> str:
    with suppress(ValueError):
        name = signal.Signals(number).name
        return f"{name}, perhaps for lack of memory" if name == "SIGKILL" else name
    return str(number)


def _tail(path: Path, start: int) -> str:
    with suppress(OSError), open(path, "rb") as file:
        file.seek(max(start, file.seek(0, 2) - _TAIL))
        return file.read(_TAIL).decode(errors="replace")
    return ""


def _last_error(output: str, code: int) -> str:
    lines = [line for line in output.splitlines() if line.strip() and not line.startswith("srun: ")]
    for line in reversed(lines):
        if (found := _EXCEPTION.fullmatch(line)) and "ChildFailedError" not in line:  # torchrun's
            return found[1]
    return f"Exit status {code}" + (f": {lines[-1]}" if lines else ".")
