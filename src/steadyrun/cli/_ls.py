"""`steadyrun ls`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from steadyrun import _report
from steadyrun._report import Summary, format_number, format_span, placed
from steadyrun.cli import _runs
from steadyrun.cli._output import (
    STATUS_STYLES,
    Csv,
    Json,
    console,
    print_json,
    table,
    text,
    wrong_call,
)
from steadyrun.cli._runs import Metrics, Place, Where

if TYPE_CHECKING:
    from rich.text import Text

Values = list[dict[str, float]]  # for each run, the last value of each metric

_BAR = 8  # characters
_NAME, _SETTING = 40, 28  # the widths down to which a name may be folded, and a setting cut


def ls(
    root: Place = ".",
    where: Where = None,
    sort: Annotated[
        str | None,
        typer.Option(
            "--sort", "-s", metavar="KEY", help="A column, setting or metric to order by."
        ),
    ] = None,
    reverse: Annotated[bool, typer.Option("--reverse", "-r", help="Reverse the order.")] = False,
    metric: Metrics = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """List runs: status, progress, best metric, and the settings that differ.

    \b
    Examples:
      steadyrun ls runs
      steadyrun ls runs --where status=killed --json
      steadyrun ls runs --where 'lr<0.01' --sort best --metric loss
    """
    _runs.one_format(as_json, as_csv)
    metrics = list(dict.fromkeys(metric or ()))
    with wrong_call():
        runs = _report.select_runs([top := _report.readable(root)], where or ())
        if runs and sort:
            runs = _report.ordered_runs(runs, sort, reverse=reverse)
        elif reverse:
            runs.reverse()
        _report.check_metrics(runs, metrics)
    values = [run.last_values(metrics) if metrics else {} for run in runs]
    if as_json:
        print_json([_runs.describe(r) | {"metrics": v} for r, v in zip(runs, values, strict=True)])
    elif as_csv:
        _runs.print_csv(_csv_rows(runs, metrics, values))
    elif runs:
        _print_table(runs, top, metrics, values)
    else:
        console().print(
            text(f"No run in {placed(top.absolute())}{' passes the test' * bool(where)}.")
        )
    _runs.warn_of_damage(runs)


def _csv_rows(runs: list[Summary], metrics: list[str], values: Values) -> list[list[Any]]:
    fields = [*_report.FIELDS, "best_key", "best", "best_step", "updated"]
    settings = _report.column_names([key for run in runs for key in run.config], fields, "config")
    headings = [*fields, *settings.values()]
    return [[*headings, *_report.column_names(metrics, headings, "metrics").values()]] + [
        [
            *(placed(run.dir), run.status, run.step, run.total_steps, run.seed),
            *(run.best and run.best.get(part) for part in ("key", "value", "step")),
            _runs.describe(run)["updated"],
            *map(run.config.get, settings),
            *map(last.get, metrics),
        ]
        for run, last in zip(runs, values, strict=True)
    ]


def _print_table(runs: list[Summary], root: Path, metrics: list[str], values: Values) -> None:
    keys, metric_keys = _report.column_headings(_report.differing_settings(runs), metrics)
    names = [run.dir.relative_to(root.expanduser()) for run in runs]
    columns = [
        ("run", [text(name if name.name else placed(root), "bold") for name in names]),
        ("status", [_runs.status_text(run.status) for run in runs]),
        ("step", [text(format_number(run.step)) for run in runs]),
        ("progress", [_bar(run.progress, run.status) for run in runs]),
        *_best_column(runs),
        *(
            (heading, [text(format_number(last.get(key))) for last in values])
            for key, heading in metric_keys.items()
        ),
        ("age", [text(_age(run), "dim") for run in runs]),
    ]
    terminal, numeric = console(), tuple(heading for heading, _ in columns[2:])
    settings = [
        (heading, [_runs.setting_text(run.settings, key) for run in runs])
        for key, heading in keys.items()
    ]
    if sum(map(_width, columns + settings)) > terminal.width:
        columns[3] = ("progress", [bar[_BAR + 1 :] for bar in columns[3][1]])
        for cell in (cell for _, cells in settings for cell in cells):
            cell.truncate(_SETTING, overflow="ellipsis")
    room = terminal.width - sum(map(_width, columns[1:])) - min(_width(columns[0]), _NAME)
    hidden = []
    for setting in settings:
        if _width(setting) <= room:
            room -= _width(setting)
            columns.append(setting)
        else:
            hidden.append(setting[0])

    listing = table(*(heading for heading, _ in columns), right=numeric)
    for row in zip(*(cells for _, cells in columns), strict=True):
        listing.add_row(*row)
    terminal.print(listing)
    if hidden:
        terminal.print(text(f"No room for {', '.join(hidden)}; --csv has every setting.", "dim"))


def _width(column: tuple[str, list[Text]]) -> int:
    heading, cells = column
    return max(cell.cell_len for cell in [text(heading), *cells]) + 2


def _age(run: Summary) -> str:
    return format_span(time.time() - run.updated) if run.updated else ""


def _best_column(runs: list[Summary]) -> list[tuple[str, list[Text]]]:
    keys = {run.best["key"] for run in runs if run.best}
    cells = [text(format_number(run.best["value"]) if run.best else "") for run in runs]
    if len(keys) <= 1:
        return [(f"best {key}", cells) for key in keys]
    notes = [text(f"{run.best['key']} " if run.best else "", "dim") for run in runs]
    return [("best", [text("") + note + cell for note, cell in zip(notes, cells, strict=True)])]


def _bar(share: float | None, status: str) -> Text:
    if share is None:
        return text("")
    done = int(share * _BAR)
    bar = text("")
    bar.append("━" * done, STATUS_STYLES[status])
    bar.append("─" * (_BAR - done), "dim")
    return bar.append(f" {int(share * 100):3d}%")
