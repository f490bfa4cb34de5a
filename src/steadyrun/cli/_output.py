"""What the commands share: exit statuses, errors, JSON, and a terminal where text stays text.

A command raises a `SteadyrunError` or an `OSError`, which becomes a sentence and status 1 (2 for a
`ConfigError`), or calls `fail`. Whatever a user wrote goes through `text` on its way to a terminal.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Literal, NoReturn

import typer

from steadyrun._report import placed, printable
from steadyrun.errors import SteadyrunError

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

FAILURE = 1
WRONG_CALL = 2

STATUS_STYLES = {
    "running": "bold cyan",
    "finished": "green",
    "stopped": "yellow",
    "killed": "magenta",
    "failed": "bold red",
    "damaged": "bold red",
}

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]


def console(*, stderr: bool = False) -> Console:
    """A console without markup, emoji codes or highlighting. rich itself honours NO_COLOR."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")
    width = None if stream.isatty() or "COLUMNS" in os.environ else 100_000  # whole lines in a pipe
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def text(value: object, style: str = "", *, lines: bool = False) -> Text:
    """`value` as it is, with control characters spelt out. Line breaks stay only with `lines`."""
    from rich.text import Text

    parts = str(value).split("\n") if lines else [str(value)]
    return Text("\n".join(map(printable, parts)), style)


def table(*headings: str, right: tuple[str, ...] = ()) -> Table:
    """A table in the command's one look. The columns named in `right` are aligned to the right."""
    from rich import box
    from rich.table import Table

    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style="dim")
    made.collapse_padding = True
    for heading in headings:  # folded, since a name or a number that is cut short is of no use
        side: Literal["left", "right"] = "right" if heading in right else "left"
        made.add_column(text(heading), justify=side, overflow="fold")
    return made


def say(line: str) -> None:
    """A sentence for the user, left whole so that a path in it can be copied."""
    console().print(text(line), soft_wrap=True)


def print_json(data: object) -> None:
    """Strict JSON. NaN and the infinities are strings, as in metrics.jsonl."""
    from steadyrun.paths import strict_json

    print(strict_json(data, indent=2))


def pull_first(run: object) -> str:
    """For a command that needs a run's folder, and finds none."""
    mirror = os.environ.get("STEADYRUN_MIRROR") or "MIRROR"
    return f"If the run is in a mirror, fetch it first: steadyrun pull {mirror} {run}"


def warn(message: object) -> None:
    _complain(text("Warning: ", "bold yellow"), message)


def fail(message: object, status: int = FAILURE) -> NoReturn:
    _complain(text("Error: ", "bold red"), message)
    raise typer.Exit(status)


@contextmanager
def wrong_call() -> Iterator[None]:
    """Inside, a plain `ValueError` or a missing path is the caller's mistake: status 2."""
    try:
        yield
    except SteadyrunError:
        raise
    except (ValueError, FileNotFoundError, NotADirectoryError) as error:
        fail(error, WRONG_CALL)


def _complain(label: Text, message: object) -> None:
    from steadyrun._secrets import hide

    console(stderr=True).print(
        label, text(hide(placed(message)), lines=True), sep="", soft_wrap=True
    )
