"""`steadyrun diff`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from steadyrun import _report
from steadyrun._report import LIMIT, format_number
from steadyrun.cli import _runs
from steadyrun.cli._output import Json, console, print_json, table, text, wrong_call

if TYPE_CHECKING:
    from rich.text import Text


def diff(
    a: Annotated[str, typer.Argument(help="A run's folder, or its mirror's address.")],
    b: Annotated[str, typer.Argument(help="The run to compare it with.")],
    as_json: Json = False,
) -> None:
    """Show where two runs differ: config, code version and results.

    \b
    Examples:
      steadyrun diff runs/baseline runs/wider
      steadyrun diff runs/baseline runs/wider --json
    """
    with wrong_call():
        folders = [_report.readable(place, history=True, one_run=True) for place in (a, b)]
        runs = [_report.summarize(folder.expanduser()) for folder in folders]
    a, b = map(_report.placed, folders)
    sections = _report.compare(*runs)
    if as_json:
        print_json({"a": a, "b": b, **sections})
    else:
        rows = table("", a, b, "")
        for title, differences in sections.items():
            rows.add_row(text(title.title(), "bold blue"), text("same" * (not differences), "dim"))
            for key, sides in differences.items():
                cells = _results(sides) if title == "results" else _settings(sides)
                rows.add_row(text(f"  {key}"), *cells)
        console().print(rows)
    _runs.warn_of_damage(runs)


def _settings(sides: dict[str, object]) -> list[Text]:
    return [_runs.setting_text(sides, side) for side in "ab"]


def _results(sides: dict[str, Any]) -> list[Text]:
    if isinstance(sides.get("a"), str):
        return [_runs.status_text(status) for status in sides.values()]
    cells = [text(format_number(sides[s])) if s in sides else text("-", "dim") for s in "ab"]
    if len(sides) == 2 and all(abs(value) < LIMIT for value in sides.values()):
        change = sides["b"] - sides["a"]
        cells.append(text("+" * (change > 0) + format_number(change, 3), "dim"))
    return cells
