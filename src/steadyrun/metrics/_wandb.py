"""`log_to="wandb"`: one W&B run for all attempts, which is sent whatever it lacks.

W&B drops a row whose own step goes backwards, and only a preview feature can make it forget one.
So our step is a metric, which the charts take as their x axis.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from steadyrun import seeding
from steadyrun._format import METRICS
from steadyrun._secrets import hide_command
from steadyrun.errors import FolderError, Stopped
from steadyrun.metrics import _history, _wandb_offline
from steadyrun.metrics._history import Row
from steadyrun.metrics._outlet import Start

if TYPE_CHECKING:
    import wandb

_ROLLBACKS = "steadyrun/rollbacks"  # in each row after one: how many there have been


class Wandb:
    def __init__(self) -> None:
        self._run: wandb.Run | None = None
        self._is_ours = False
        self._summary: Row = {}  # the last value that W&B got for each key
        self._known: dict[int, Row] = {}  # what it has of the steps that may come again
        self._branch: Row = {}
        self._charted = {"step"}

    def open(self, start: Start) -> None:
        if self._run is None:
            self._connect(start)
        rollbacks = start.record.get("rollbacks", [])
        self._branch = {_ROLLBACKS: len(rollbacks)} if rollbacks else {}
        # A kill loses what was on its way, also from before the checkpoint, and a fork is new.
        last = self._summary.get("step", -1)
        unheard_of = rollbacks[self._summary.get(_ROLLBACKS, 0) :]
        reached = min([last, *(rollback["to_step"] for rollback in unheard_of)])
        self._known, lacking = {}, []
        with suppress(FolderError):  # the run has accepted all that is before its checkpoint
            for row in _history.rows(start.dir / METRICS):
                step = row["step"]
                if step == last == reached:  # it may have got only some of the keys
                    self._known[step] = _agreed(row, self._summary)
                elif start.step <= step <= reached:
                    self._known[step] = row
                if step < start.step and (step > reached or step == last):
                    lacking.append(row)
        if start.newest and start.newest["step"] == start.step:
            lacking.append(start.newest)
        self.send(lacking)

    def send(self, rows: list[Row]) -> None:
        if self._run is None:
            return
        for row in rows:
            same = _agreed(row, self._known.get(row["step"], {})).keys()
            if not (news := {key: row[key] for key in row.keys() - same - {"step"}}):
                continue
            if row["step"] in self._known:
                self._known[row["step"]] |= news
            news |= {"step": row["step"], **self._branch}
            # Not with "*", which would take in what the script logs itself.
            for key in news.keys() - self._charted:
                self._run.define_metric(key, step_metric="step")
            self._charted.update(news)
            self._run.log(news)
            self._summary |= news

    def close(self, error: BaseException | None) -> None:
        run, self._run = self._run, None
        if run is not None and self._is_ours:
            if isinstance(error, Stopped):
                run.mark_preempting()
            has_failed = error.code if isinstance(error, SystemExit) else error
            run.finish(exit_code=1 if has_failed else 0)

    def _connect(self, start: Start) -> None:
        with seeding.preserved():  # a sink must not change what the script draws
            import wandb

            self._is_ours = wandb.run is None
            run = wandb.run or wandb.init(
                id=start.record["id"],
                resume="allow",
                name=os.environ.get("WANDB_NAME") or _name(start.dir),
                config=start.config,
                # W&B would upload the output and the command line as they are, secrets and all.
                settings=wandb.Settings(
                    console="off", x_disable_meta=hide_command(sys.argv) != sys.argv
                ),
            )
        self._run = run
        run.define_metric("step", hidden=True)
        if run.offline:
            self._summary = _wandb_offline.last_values(Path(run.dir).parents[1], run.id)
        self._summary |= dict(run.summary)


def _agreed(row: Row, other: Row) -> Row:
    return {
        key: value
        for key, value in row.items()
        if key in other and (value == other[key] or repr(value) == repr(other[key]))  # for NaN
    }


def _name(folder: Path) -> str:
    """The last part alone may be the same for many points of a sweep."""
    here = Path.cwd()
    return (folder.relative_to(here) if here in folder.parents else folder).as_posix()
