"""What the commands that read runs share: their arguments, and how they print what they find."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Annotated, Any

import typer

from steadyrun._report import Summary, as_csv, format_setting, placed
from steadyrun.cli._output import STATUS_STYLES, WRONG_CALL, fail, text, warn

if TYPE_CHECKING:
    from rich.text import Text

Place = Annotated[
    str,
    typer.Argument(help="A folder with runs at any depth, or an address such as s3://BUCKET/PATH."),
]
Where = Annotated[
    list[str] | None,
    typer.Option(
        "--where",
        "-w",
        metavar="TEST",
        help="Only runs that pass, such as status=killed, 'lr<0.01' or 'dir=*vit*'. Repeatable.",
    ),
]
Metrics = Annotated[
    list[str] | None,
    typer.Option("--metric", "-m", metavar="KEY", help="A metric to show. Repeatable."),
]
Over = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY", help="A setting to average over, such as seed. Repeatable."),
]
At = Annotated[str, typer.Option(metavar="last|best", help="Which value of each run counts.")]


def status_text(status: object) -> Text:
    return text(status, STATUS_STYLES.get(str(status), ""))


def setting_text(settings: dict[str, Any], key: str) -> Text:
    return text(format_setting(settings[key])) if key in settings else text("-", "dim")


def warn_of_damage(runs: Iterable[Summary]) -> None:
    for run in runs:
        if run.problem is not None:
            warn(run.problem)


def one_format(as_json: bool, as_csv: bool) -> None:
    if as_json and as_csv:
        fail("Choose --json or --csv, not both.", WRONG_CALL)


def print_csv(rows: Iterable[Iterable[object]]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(as_csv(rows).encode(encoding, "backslashreplace").decode(encoding), end="")


def describe(run: Summary) -> dict[str, Any]:
    """The JSON keys that `ls` and `show` have in common."""
    updated = run.updated and datetime.fromtimestamp(run.updated, timezone.utc)
    names = ("status", "step", "total_steps", "checkpoint", "seed", "forked_from", "best")
    return (
        {"dir": placed(run.dir)}
        | {name: getattr(run, name) for name in names}
        | {
            "config": run.config,
            "updated": updated.isoformat(timespec="seconds") if updated else None,
            "problem": run.problem and placed(run.problem),
        }
    )
