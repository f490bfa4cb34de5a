"""What the commands share that run the user's script on trial."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from steadyrun.cli._output import WRONG_CALL, fail

Scratch = Annotated[
    Path | None,
    typer.Option(
        exists=True,
        file_okay=False,
        writable=True,
        metavar="FOLDER",
        help="Keep the temporary checkpoints here, and not beside the run's folder.",
    ),
]


def require_a_program(command: list[str], call: str) -> None:
    """`call` is what the user typed before it."""
    if os.name != "posix":
        fail(f"{call} needs POSIX signals. On Windows, run it under WSL.")
    if shutil.which(command[0]) is None:
        fail(f"{command[0]!r} is not a program. {_repair(command, call)}", WRONG_CALL)


def _repair(command: list[str], call: str) -> str:
    first, *rest = command[0].split() or [""]
    if "=" in first:
        return f"Put {first} before `steadyrun`."
    if rest and shutil.which(first):
        return f"Leave out the quotes: {call} -- {command[0]}"
    meant = command if command[0].endswith(".py") else ["train.py"]
    return f"Try: {call} -- python {shlex.join(meant)}"


def seconds_of(flag: str, value: str) -> float:
    from steadyrun.timing import parse_duration

    try:
        return parse_duration(value)
    except ValueError:
        fail(f"{flag} needs a duration such as 30s or 5m, not {value!r}.", WRONG_CALL)


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Leave by an exception, which kills the script and deletes the scratch folders on its way."""
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
    numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]

    def leave(number: int, _: object) -> None:
        for other in numbers:
            signal.signal(other, signal.SIG_IGN)  # a second Ctrl-C must not cut that short
        raise SystemExit(128 + number)

    before = {number: signal.signal(number, leave) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
