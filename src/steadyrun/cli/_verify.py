"""`steadyrun verify`."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from rich import filesize

from steadyrun import _report
from steadyrun._wording import counted
from steadyrun.cli._output import FAILURE, Json, console, print_json, text, wrong_call
from steadyrun.errors import FolderError

_LOOKS = {"intact": ("✓", "green"), "damaged": ("✗", "bold red"), "incomplete": ("·", "dim")}


def verify(
    run: Annotated[Path, typer.Argument(help="A run's folder, or one checkpoint.")],
    as_json: Json = False,
) -> None:
    """Rehash every checkpoint, change nothing, and exit 1 if anything is damaged.

    \b
    Examples:
      steadyrun verify runs/digits
      steadyrun verify runs/digits/checkpoints/step-00000200 --json
    """
    with wrong_call():
        checkpoints, problems = _report.verify_run(run.expanduser())
    if as_json:
        verdict = {"dir": run, "ok": not problems}
        print_json(verdict | {"checkpoints": checkpoints, "problems": problems})
    else:
        lines = []
        for each in checkpoints:
            sign, style = _LOOKS[each.status]
            size = f", {filesize.decimal(each.bytes)}" * (each.status == "intact")
            lines.append(
                text("") + text(sign, style) + text(f" {each.dir.name}  {each.status}{size}")
            )
        lines += [text(problem, "red") for problem in problems]
        if problems and (mirror := _mirror_of(run.expanduser())):
            lines.append(
                text(
                    "A run with a mirror resumes from there, and ranks with folders of their own "
                    f"have whole checkpoints only there. To verify it: steadyrun pull {mirror} NEW"
                )
            )
        if not problems:
            intact = counted(sum(c.status == "intact" for c in checkpoints), "checkpoint")
            lines.append(text(f"Nothing is damaged: {intact} rehashed.", "green"))
        console().print(*lines, sep="\n", soft_wrap=True)
    if problems:
        raise typer.Exit(FAILURE)


def _mirror_of(run: Path) -> str | None:
    with suppress(OSError, FolderError):
        mirror = _report.summarize(run).mirror
        return mirror["address"] if mirror else None
    return None
