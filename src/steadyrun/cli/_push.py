"""`steadyrun push`."""

from typing import Annotated

import typer

from steadyrun.cli._moving import At, move
from steadyrun.cli._output import Json


def push(
    source: Annotated[str, typer.Argument(help="A run's folder, on this machine.")],
    dest: Annotated[
        str, typer.Argument(help="The copy's own folder, HOST:PATH or s3://BUCKET/PATH.")
    ],
    at: At = None,
    as_json: Json = False,
) -> None:
    """Copy a run from this machine, also while it is running.

    Only complete, verified checkpoints arrive, and the copy resumes exactly.

    Repeat it to send what is new, or after an interruption.

    It never overwrites a different or live run, or the copy's own work.

    \b
    Examples:
      steadyrun push runs/digits cluster:runs/digits
      steadyrun push runs/digits s3://bucket/digits --at last
    """
    move("push", source, dest, at, as_json)
