"""`steadyrun sweep`: run a command for each point of a grid, here or on Slurm."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from steadyrun.cli._output import FAILURE, WRONG_CALL, Json, fail, wrong_call

_INTERRUPTED = 130  # as a shell reports Ctrl-C


def sweep(
    file: Annotated[Path, typer.Argument(help="YAML with `grid`, `zip` or `cases`.")],
    root: Annotated[
        Path, typer.Option("--dir", metavar="ROOT", help="Holds a folder for each point.")
    ],
    command: Annotated[
        list[str] | None, typer.Argument(help="After `--`. It gets key=value arguments.")
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(
            "--jobs",
            "-j",
            min=1,
            metavar="N",
            help="Points at a time. By default 1, and on Slurm no limit.",
        ),
    ] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit a Slurm job array.")] = False,
    sbatch: Annotated[
        list[str] | None,
        typer.Option("--sbatch", metavar="OPTIONS", help="For sbatch. Can be repeated."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the points, and start nothing.")
    ] = False,
    allow_new_command: Annotated[
        bool,
        typer.Option(
            "--allow-new-command", help="Keep the folder's runs, though another command made them."
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Run a script for each point of a grid. The same command goes on after any interruption.

    Finished points are left alone, killed and stopped ones resume, and failed ones are retried.

    The exit status is 1 if a point failed, and 75 if points stopped before their end.

    \b
    Examples:
      steadyrun sweep grid.yaml --dir runs/grid --dry-run
      steadyrun sweep grid.yaml --dir runs/grid --jobs 4 -- python train.py
      steadyrun sweep grid.yaml --dir runs/grid --slurm \\
          --sbatch '--time=4:00:00 --gpus=1' -- python train.py
    """
    from steadyrun._session import requeue_job
    from steadyrun._sweep import LocalRunner, Sweep, find_queued, sbatch_options, submit_arrays
    from steadyrun.cli import _sweep_display as display
    from steadyrun.errors import Stopped

    if not command and not dry_run:
        fail("Give the command to run at the end, as in `-- python train.py`.", WRONG_CALL)
    if sbatch and not slurm:
        fail("--sbatch has no effect without --slurm. Add that, or remove this.", WRONG_CALL)
    with wrong_call():
        options = sbatch_options(sbatch or [])
        plan = Sweep(file, root, command or [])
        if command and not allow_new_command:
            plan.refuse_another_command()
        if dry_run:
            if slurm:
                find_queued(plan)
            return display.listing(plan, as_json)
        if slurm:
            return display.submission(plan, submit_arrays(plan, options, jobs), as_json)
        plan.require_program()
        plan.take_over()

    runner = LocalRunner(plan, jobs or 1)
    with display.progress(runner) as on_tick:
        runner.run(on_tick)
    display.outcome(runner, as_json)
    statuses = set(plan.counts())
    if runner.misspelt:
        fail(f"{file}: {runner.misspelt.note.error} No more points were started.", WRONG_CALL)
    if runner.signal == "SIGINT":
        raise typer.Exit(_INTERRUPTED)
    if statuses != {"finished"}:
        if runner.signal or runner.interrupted:  # if the whole sweep is one batch job
            requeue_job(runner.signal or "points stopped before their end")
        raise typer.Exit(FAILURE) if runner.failed else Stopped()
