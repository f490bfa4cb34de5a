"""The HTML report: one file that holds its data, its style and its script."""

from __future__ import annotations

import json
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from string import Template

from steadyrun._report._page_data import page_data
from steadyrun._report._summary import Summary

# They share one scope, and only the last one does anything as it loads.
_SCRIPTS = (
    *("elements", "values", "where", "model", "groups", "table", "curves", "scales"),
    *("paint", "readout", "gestures", "charts", "legend", "story", "main"),
)


def build_page(
    root: Path,
    runs: list[Summary],
    metric: str | None,
    over: list[str],
    at: str,
    notes: Sequence[str] = (),
) -> str:
    def read(name: str) -> str:
        return resources.files(__package__).joinpath("page").joinpath(name).read_text("utf-8")

    data = {"title": root.resolve().name, "notes": notes} | page_data(runs, metric, over, at)
    # Without a "<", no text of the user's can end the script element or open a comment in it.
    encoded = json.dumps(data, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")
    script = "\n".join(read(f"{name}.js") for name in _SCRIPTS)
    return Template(read("page.html")).substitute(
        style=read("page.css"), data=encoded, script=script
    )
