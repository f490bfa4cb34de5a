"""`steadyrun replay`."""

from __future__ import annotations

import dataclasses
import shlex
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from steadyrun.cli._output import FAILURE, WRONG_CALL, Json, fail, print_json, pull_first
from steadyrun.cli._scripts import Scratch, require_a_program, seconds_of, unwinding_on_signals

if TYPE_CHECKING:
    from steadyrun._check import Report, ScriptError


def replay(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder.")],
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="COMMAND", help="The command that trained it, after --."),
    ] = None,
    step: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="The step to look into. By default, the first whose logged values or weights are "
            "not finite.",
        ),
    ] = None,
    pdb: Annotated[
        bool, typer.Option("--pdb", help="After the report, stop in pdb at the step's start.")
    ] = False,
    rank: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="R", help="The rank that --pdb stops. By default, the one at fault."
        ),
    ] = None,
    save_batch: Annotated[
        Path | None,
        typer.Option(dir_okay=False, metavar="FILE", help="Write the batch, for torch.load."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="A metric not to compare; a glob. Repeatable."),
    ] = None,
    scratch: Scratch = None,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="Give up when no step ends for this long.")
    ] = "30m",
    as_json: Json = False,
) -> None:
    """Take a step of a run again, and find the samples and the layer at fault.

    Runs your unchanged command in a scratch folder, from the nearest earlier
    checkpoint. The run's files do not change, and it may be live. Exits with 1 if
    the replay does not log what the run did.

    Examples:
      steadyrun replay runs/a -- python train.py
      steadyrun replay runs/a --step 26 --save-batch bad.pt -- python train.py
      steadyrun replay runs/a --pdb -- torchrun --nproc-per-node 2 train.py
    """
    from steadyrun._check import NoSuchStepError, Replay, Request, ScriptError
    from steadyrun._secrets import hide_data
    from steadyrun.cli._check_display import Progress
    from steadyrun.cli._replay_display import show

    command = _checked(run, command, save_batch)
    if rank is not None and not pdb:
        fail("--rank says which rank --pdb stops, so it needs --pdb.", WRONG_CALL)
    patience = seconds_of("--timeout", timeout)
    request = Request(run, command, step, save_batch, pdb, ignore or [], scratch, patience)
    progress = Progress(quiet=as_json)
    try:
        with unwinding_on_signals(), closing(Replay(request, progress)) as trial:
            with progress:
                report = trial.report()
            if as_json:
                print_json(hide_data(dataclasses.asdict(report)))
            else:
                show(report)
            if pdb:
                sys.stdout.flush()
                terminal = sys.stderr if as_json else sys.stdout
                trial.debug(report.step, _rank_to_debug(report, rank), terminal.buffer)
    except NoSuchStepError as error:
        fail(error, WRONG_CALL)
    except ScriptError as error:
        _fail_with_the_script(error)
    if report.history.matches is False or (save_batch and not report.batch_file):
        raise typer.Exit(FAILURE)


def _checked(run: Path, command: list[str] | None, batch_file: Path | None) -> list[str]:
    from steadyrun._format import RECORD, last_trained, read_record

    if not (run / RECORD).is_file():
        cause = f"it has no {RECORD}" if run.is_dir() else "there is no such folder"
        hint = "" if run.exists() else f"\n{pull_first(run)}"
        fail(
            f"{run} is not a run: {cause}. Write: steadyrun replay RUN -- COMMAND{hint}", WRONG_CALL
        )
    call = f"steadyrun replay {shlex.quote(str(run))}"
    if not command:
        attempt = last_trained(read_record(run)["attempts"]) or {}
        known = attempt.get("command") if attempt.get("world_size") == 1 else None
        words = shlex.join(known or ["python", "train.py"])
        fail(f"Add the command that trained the run, as in: {call} -- {words}", WRONG_CALL)
    require_a_program(command, call)
    if batch_file is not None and batch_file.resolve().is_relative_to(run.resolve()):
        fail(f"A replay leaves {run} as it is. Give --save-batch a file outside it.", WRONG_CALL)
    return command


def _rank_to_debug(report: Report, asked: int | None) -> int:
    if asked is None:
        return next((one.rank for one in (*report.bad_inputs, report.module) if one), 0)
    if asked >= report.ranks:
        fail(f"There is no rank {asked}: the last is {report.ranks - 1}.", WRONG_CALL)
    return asked


def _fail_with_the_script(error: ScriptError) -> NoReturn:
    from steadyrun._check import for_failure

    summary, hints = for_failure(error, 1, resumed=False)
    lines = f"\n\nIts last lines:\n{error.output}" if error.output else ""
    fail(" ".join([summary, *hints]) + lines.replace("\r", "\n").expandtabs())
