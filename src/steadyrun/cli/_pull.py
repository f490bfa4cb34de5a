"""`steadyrun pull`."""

from typing import Annotated

import typer

from steadyrun.cli._moving import At, move
from steadyrun.cli._output import Json


def pull(
    source: Annotated[str, typer.Argument(help="A run: a folder, HOST:PATH or s3://BUCKET/PATH.")],
    dest: Annotated[str, typer.Argument(help="The copy's own folder, on this machine.")],
    at: At = None,
    as_json: Json = False,
) -> None:
    """Copy a run to this machine, also while it is running.

    Only complete, verified checkpoints arrive, and the copy resumes exactly.

    Repeat it to get what is new, or after an interruption.

    It never overwrites a different or live run, or the copy's own work.

    \b
    Examples:
      steadyrun pull cluster:runs/digits runs/digits
      steadyrun pull s3://bucket/digits runs/digits --at best
    """
    move("pull", source, dest, at, as_json)
