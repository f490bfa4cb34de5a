"""`steadyrun summary`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from steadyrun import _report
from steadyrun._report import Group, Measure, decimals
from steadyrun._wording import abridged, counted
from steadyrun.cli import _runs
from steadyrun.cli._output import Csv, Json, console, print_json, table, text, warn, wrong_call
from steadyrun.cli._runs import At, Over, Place, Where

_FIGURES = ("mean", "std", "count", "left_out")


def summary(
    root: Place = ".",
    metric: Annotated[
        str | None,
        typer.Option(
            "--metric",
            "-m",
            metavar="KEY",
            help="KEY, max:KEY or min:KEY. By default, that of Run(best=...).",
        ),
    ] = None,
    over: Over = None,
    at: At = "last",
    where: Where = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """Mean, standard deviation and count of a metric for each setting, over seeds.

    Unfinished and diverged runs are named, and not averaged in.

    \b
    Examples:
      steadyrun summary runs/sweep --metric val_acc --over seed
      steadyrun summary runs/sweep --metric min:val_loss --at best --csv
      steadyrun summary runs/folds --over seed --over data.fold
    """
    _runs.one_format(as_json, as_csv)
    over = over or ["seed"]
    with wrong_call():
        runs = _report.require_runs([top := _report.readable(root, history=True)], where or ())
        by = _report.measure_runs(runs, metric, at)
        keys, groups = _report.group_axes(runs, over), _report.group_runs(runs, over, by)
    if as_json:
        print_json([_describe(group, by) for group in groups])
    elif as_csv:
        _runs.print_csv(_csv_rows(groups, keys))
    else:
        _print_table(groups, keys, by, over)
    _runs.warn_of_damage(runs)
    for note in points_without_a_run(top):
        warn(note)


def points_without_a_run(root: Path) -> list[str]:
    """A note, if a sweep has points that no table of runs would show."""
    from steadyrun._format import is_run
    from steadyrun._sweep import CLAIM

    points = (claim.parent for claim in root.expanduser().glob(f"*/{CLAIM}"))
    if not (names := sorted(point.name for point in points if not is_run(point))):
        return []
    count = counted(len(names), "point")
    return [f"Left out {count} of the sweep whose script has opened no Run: {abridged(names, 3)}"]


def _describe(group: Group, by: Measure) -> dict[str, Any]:
    return {
        "settings": group.settings,
        "metric": by.key,
        "at": by.at,
        "mean": group.mean,
        "std": group.std,
        "count": len(group.values),
        "runs": [
            {"dir": _report.placed(p.run.dir), "value": p.value, "left_out": p.left_out}
            for p in group.points
        ],
    }


def _csv_rows(groups: list[Group], keys: list[str]) -> list[list[Any]]:
    return [[*_report.column_names(keys, _FIGURES, "config").values(), *_FIGURES]] + [
        [*map(g.settings.get, keys), g.mean, g.std, len(g.values), g.left_out] for g in groups
    ]


def _print_table(groups: list[Group], keys: list[str], by: Measure, over: list[str]) -> None:
    best, terminal = _report.winner(groups, by), console()
    notes = "left out" * any(group.left_out for group in groups)
    rows = table(*keys, "mean", "std", "count", "", notes, right=_FIGURES)
    places = decimals([mean for group in groups if (mean := group.mean) is not None])
    for group in groups:
        rows.add_row(
            *(_runs.setting_text(group.settings, key) for key in keys),
            *(text("" if v is None else format(v, places)) for v in (group.mean, group.std)),
            text(len(group.values)),
            text("★" * (group is best)),
            text(group.left_out, "yellow"),
            style="bold green" if group is best else "",
        )
    terminal.print(text(f"{by}, over {' and '.join(over)}", "bold blue"))
    terminal.print(rows)
