"""`steadyrun rollback`."""

from __future__ import annotations

import re
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from steadyrun import _report
from steadyrun._folder import Folder
from steadyrun._format import (
    Manifest,
    Stretches,
    joined,
    read_manifest,
    skipped_by,
    steps_in,
    verify_checkpoint,
)
from steadyrun.checkpoint import rewind, rollback_candidates, rollback_target, rollback_text
from steadyrun.cli._output import WRONG_CALL, fail, say, wrong_call
from steadyrun.errors import LockedError

_STRETCH = re.compile(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?", re.ASCII)


def rollback(
    run: Annotated[Path, typer.Argument(help="A run's folder.")],
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="STEPS", help="Steps to leave out, as in 26 or 24-26. Repeatable."),
    ] = None,
    to: Annotated[
        int | None,
        typer.Option(min=0, metavar="STEP", help="Go back at least as far as this step."),
    ] = None,
) -> None:
    """Take a run back to a healthy checkpoint, to go on without some steps' batches.

    Then run the same training command again. Nothing is deleted.

    \b
    Examples:
      steadyrun rollback runs/digits --skip 26
      steadyrun rollback runs/digits --skip 24-26
      steadyrun rollback runs/digits --to 20
    """
    stretches = joined(_stretch(part) for value in skip or () for part in value.split(","))
    if not stretches and to is None:
        fail("Say which steps to leave out, as in --skip 26, or give --to STEP.", WRONG_CALL)
    with wrong_call():
        found = _report.summarize(run.expanduser())
    if found.status == "running":
        raise LockedError(
            f"{found.dir} is running. Stop it first, or let its script call run.rollback()."
        )
    reached = found.step or 0
    if stretches and found.total_steps and stretches[-1][1] > max(found.total_steps, reached):
        fail(f"{found.dir} ends at step {found.total_steps}, so it has no later one.", WRONG_CALL)
    with closing(Folder(found.dir, found.seed or 0)) as folder:
        _roll_back(folder, stretches, to, reached)


def _roll_back(folder: Folder, stretches: Stretches, to: int | None, reached: int) -> None:
    known = skipped_by(folder.record.get("rollbacks", []))
    if to is None and joined([*known, *stretches]) == known:
        say(f"{folder.path} already leaves out {steps_in(stretches)}. Nothing has changed.")
        return
    limits = [first - 1 for first, _ in stretches] + ([] if to is None else [to])
    target = rollback_target(rollback_candidates(folder.path, min(limits)), _verified)
    folder.close_the_last_attempt()
    done = rewind(folder, target.run, stretches, max(reached, target.run.step), "command")
    say(f"Rolled {folder.path} back {rollback_text(done)}.")
    say(f"What came later is in {folder.path / done['abandoned']}.")
    say("Run the same training command to go on.")


def _verified(folder: Path) -> Manifest:
    verify_checkpoint(manifest := read_manifest(folder))
    return manifest


def _stretch(text: str) -> list[int]:
    match = _STRETCH.fullmatch(text)
    first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 1 <= first <= last:
        fail(
            f"--skip {text!r} is not understood. Give a step such as 26, or the first and the "
            "last, as in 24-26. Steps count from 1.",
            WRONG_CALL,
        )
    return [first, last]
