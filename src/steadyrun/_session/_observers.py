"""Who watches a session: the progress display, the sinks, the watchdog, and a command's probe."""

from __future__ import annotations

import os
import pkgutil

from steadyrun._session import OBSERVER_VARIABLE
from steadyrun._session._observer import Observer
from steadyrun._session._options import Options
from steadyrun._session._progress import Progress
from steadyrun._session._watchdog import Watchdog
from steadyrun.metrics import Row, Sinks, Start


def usual_observers(options: Options) -> list[Observer]:
    probe = os.environ.get(OBSERVER_VARIABLE)
    observers = [Progress(), _Sinks(), *([Watchdog()] if options.watchdog is not None else [])]
    return [*observers, *([pkgutil.resolve_name(probe)()] if probe else [])]


class _Sinks(Observer):
    _sinks: Sinks | None = None
    _error: BaseException | None = None

    def history_opened(self, step: int, newest: Row | None) -> None:
        options, folder = self.session.options, self.session.attempt.folder
        if folder is not None:
            self._sinks = self._sinks or Sinks(options.log_to)
            self._sinks.open(Start(options.dir, folder.record, options.config, step, newest))

    def reported(self, rows: list[Row]) -> None:
        if self._sinks is not None:
            self._sinks.send(rows)

    def closing(self, error: BaseException | None) -> None:
        self._error = error

    def close(self) -> None:
        if self._sinks is not None:
            self._sinks.close(self._error)
