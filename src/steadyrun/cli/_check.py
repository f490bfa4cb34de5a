"""`steadyrun check`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from steadyrun.cli._output import FAILURE, WRONG_CALL, Json, fail, print_json
from steadyrun.cli._scripts import Scratch, require_a_program, seconds_of, unwinding_on_signals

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
    scratch: Scratch = None,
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

    require_a_program(command, "steadyrun check")
    seconds = seconds_of("--time", time) if time else None if steps else _DEFAULT_SECONDS
    patience = seconds_of("--timeout", timeout)
    settings = Settings(
        steps, seconds, patience, scratch, loop, ignore or [], _counts(ranks, command)
    )

    with unwinding_on_signals(), Progress(quiet=as_json) as progress:
        result = check_script(command, settings, progress)
    if as_json:
        print_json(hide_data(dataclasses.asdict(result)))
    else:
        show(result)
    if result.verdict != "exact":
        raise typer.Exit(FAILURE)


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
