"""What a session tells those who watch it. It knows none of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from steadyrun._session._options import Options
    from steadyrun._session._session import Session
    from steadyrun.metrics import Row


class Observer:
    """Override the events that matter. They come on every rank, but rows only on the leader."""

    report_every = 1.0  # seconds between the rows that it wants

    def redirect(self, options: Options) -> Options:
        """Before the folder is touched: the options to use instead."""
        return options

    def opened(self, session: Session) -> None:
        self.session = session

    def history_opened(self, step: int, newest: Row | None) -> None:
        """The history goes on from `step`; whatever came later is dropped."""

    def iterating(self) -> None:
        """The script asks a loop for its first item, or goes on with one that it had left."""

    def step_began(self) -> None: ...

    def step_ending(self) -> None:
        """The script's part of the step is done, and it is not too late to ask for a save."""

    def reported(self, rows: list[Row]) -> None: ...

    def saved(self) -> None:
        """The loop's pause for a checkpoint is over."""

    def replaying(self, what: str, done: int, total: int) -> None: ...

    def paused(self) -> None:
        """No step follows for now: the loop is ending, or was left, perhaps by an exception."""

    def left_early(self) -> None:
        """The script has left its loop, with `break` or an exception. Talk to no other rank."""

    def loop_left(self) -> None:
        """The phase is over, and safe."""

    def closing(self, error: BaseException | None) -> None:
        """The block ends."""

    def close(self) -> None: ...


class Broadcast(Observer):
    """One observer that stands for all. An event that nobody wants costs next to nothing."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        self._observers = observers
        self.report_every = min((one.report_every for one in observers), default=self.report_every)
        for name, default in vars(Observer).items():
            if callable(default) and name not in vars(Broadcast):
                keen = [one for one in observers if getattr(type(one), name) is not default]
                calls = [getattr(one, name) for one in keen]
                if calls:
                    setattr(self, name, calls[0] if len(calls) == 1 else _in_turn(calls))

    def redirect(self, options: Options) -> Options:
        for observer in self._observers:
            options = observer.redirect(options)
        return options

    def opened(self, session: Session) -> None:
        for observer in self._observers:
            observer.opened(session)


def _in_turn(calls: list[Callable[..., None]]) -> Callable[..., None]:
    def call_each(*arguments: object) -> None:
        for call in calls:
            call(*arguments)

    return call_each
