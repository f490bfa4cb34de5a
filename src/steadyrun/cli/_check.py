"""`steadyrun check`."""

from __future__ import annotations

import dataclasses
import os
import shlex
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from steadyrun.cli._output import FAILURE, WRONG_CALL, Json, fail, print_json

_DEFAULT_SECONDS = 20.0
_LAUNCHERS = {"torchrun", "torch.distributed.run", "torch.distributed.launch", "srun", "accelerate"}


def check(
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="What starts your training, after --.")
    ],
    steps: Annotated[
        int | None,
        typer.Option(min=2, metavar="N", help="Compare N steps, however long they take."),
    ] = None,
    time: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help="Compare at most the steps that fit in this time, which is 20s unless --steps "
            "is given. They run two or three times.",
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Leave out a metric or object; a glob. Repeatable."),
    ] = None,
    loop: Annotated[
        int,
        typer.Option(
            min=1,
            metavar="N",
            help="Check the script's N-th Run. The earlier ones run in full, and so does the code "
            "after them.",
        ),
    ] = 1,
    ranks: Annotated[
        str | None,
        typer.Option(
            metavar="COUNTS",
            help="Also prove that these process counts, such as 1,3, give the same bits. The "
            "check starts torchrun itself.",
        ),
    ] = None,
    scratch: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            writable=True,
            metavar="FOLDER",
            help="Keep the temporary checkpoints here, and not beside the script's run folder.",
        ),
    ] = None,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="Give up when no step ends for this long.")
    ] = "5m",
    as_json: Json = False,
) -> None:
    """Prove that a script resumes exactly, or find where it does not.

    Runs your command for a few steps in scratch folders: once left alone, and
    once killed with SIGKILL and resumed. After every step it compares the batch,
    the metrics and all tracked state. Your run's folder is not touched, and the
    code after the loop does not run.

    Examples:
      steadyrun check -- python train.py optim.lr=3e-4
      steadyrun check -- torchrun --nproc-per-node 2 train.py
      steadyrun check --ranks 1,3 -- python train.py
      steadyrun check --steps 500 --ignore 'perf/*' -- python train.py
    """
    from steadyrun._check import Settings, check_script
    from steadyrun._secrets import hide_data
    from steadyrun.cli._check_display import Progress, show

    if os.name != "posix":
        fail("steadyrun check needs POSIX signals. On Windows, run it under WSL.")
    if shutil.which(command[0]) is None:
        fail(f"{command[0]!r} is not a program. {_repair(command)}", WRONG_CALL)
    seconds = _seconds("--time", time) if time else None if steps else _DEFAULT_SECONDS
    patience = _seconds("--timeout", timeout)
    settings = Settings(
        steps, seconds, patience, scratch, loop, ignore or [], _counts(ranks, command)
    )

    with _unwinding_on_signals(), Progress(quiet=as_json) as progress:
        result = check_script(command, settings, progress)
    if as_json:
        print_json(hide_data(dataclasses.asdict(result)))
    else:
        show(result)
    if result.verdict != "exact":
        raise typer.Exit(FAILURE)


def _repair(command: list[str]) -> str:
    first, *rest = command[0].split() or [""]
    if "=" in first:
        return f"Put {first} before `steadyrun`."
    if rest and shutil.which(first):
        return f"Leave out the quotes: steadyrun check -- {command[0]}"
    meant = command if command[0].endswith(".py") else ["train.py"]
    return f"Try: steadyrun check -- python {shlex.join(meant)}"


def _counts(ranks: str | None, command: list[str]) -> list[int]:
    if ranks is None:
        return []
    parts = [part.strip() for part in ranks.split(",")]
    counts = list(dict.fromkeys(int(part) if part.isdecimal() else 0 for part in parts))
    if len(counts) < 2 or 0 in counts:
        fail(f"--ranks needs two or more process counts, such as 1,3, not {ranks!r}.", WRONG_CALL)
    if _LAUNCHERS & {Path(word).name for word in command[:3]}:
        fail("--ranks starts the processes itself. Give it one: -- python train.py", WRONG_CALL)
    return counts


def _seconds(flag: str, value: str) -> float:
    from steadyrun.timing import parse_duration

    try:
        return parse_duration(value)
    except ValueError:
        fail(f"{flag} needs a duration such as 30s or 5m, not {value!r}.", WRONG_CALL)


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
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
