"""What `run.steps` and `run.epochs` return: Python's `for`, turned into calls on a session."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from types import GeneratorType
from typing import Any, Generic, TypeVar

from steadyrun._session import Loop, Session, uncounted
from steadyrun.errors import SteadyrunError, UsageError

T = TypeVar("T")
_WRAPPERS = 4  # between `enumerate` and us: a progress bar, a zip and its tuple


class _Iteration(Generic[T]):
    def __init__(self, session: Session, loop: Loop, length: int | None) -> None:
        self._session, self._loop, self._length = session, loop, length
        self._is_running = self._has_item = self._is_over = False

    def __iter__(self) -> Iterator[T]:
        """Only the `for` statement holds this generator, so it is closed as that is left."""
        try:
            while self._advance():
                yield self._item()
        except GeneratorExit:
            self._interrupt()
            raise

    def __next__(self) -> T:
        if not self._advance():
            raise StopIteration
        return self._item()

    def __len__(self) -> int:
        """Of the whole loop, also after a resume."""
        if self._length is None:
            raise TypeError("This loop has no len(), since its loader has none.")
        return self._length

    def __bool__(self) -> bool:
        return True

    def __del__(self) -> None:
        self._interrupt()
        if self._has_item and not self._is_over and self._is_whole_loop:
            self._loop.release()  # nobody can go on with it, so its workers may end

    def close(self) -> None:
        self.__del__()
        self._is_over = True

    @property
    def _is_whole_loop(self) -> bool:
        return True

    def _advance(self) -> bool:
        if self._is_over or not self._is_current():
            return False
        try:
            if not self._is_running:
                self._is_running = True
                self._begin()
            self._has_item = self._move()
        except BaseException as error:
            if isinstance(error, SteadyrunError) or not isinstance(error, Exception):
                self._session.fail(error)
            self._has_item = True
            self.close()  # the loader's own error is like one from the loop's body
            raise
        self._is_over = not self._has_item
        return self._has_item

    def _interrupt(self) -> None:
        if self._is_running and not self._is_over and self._is_current():
            self._is_running = False
            self._leave_early()

    def _is_current(self) -> bool:
        return self._loop.is_open

    def _begin(self) -> None:
        self._session.iterate(self._loop)

    def _leave_early(self) -> None:
        self._session.break_loop(self._loop)

    def _move(self) -> bool:
        raise NotImplementedError

    def _item(self) -> T:
        raise NotImplementedError


class Epochs(_Iteration[int]):
    def _move(self) -> bool:
        session, loop = self._session, self._loop
        if loop.in_epoch or loop.current is not None:
            session.end_epoch(loop)
        if session.begin_epoch(loop) is not None:
            return True
        session.leave_loop(loop)
        return False

    def _item(self) -> int:
        return self._loop.epoch


class Steps(_Iteration[Any]):
    """With `start`, each item comes with its index in the epoch."""

    def __init__(self, session: Session, loop: Loop, length: int | None, start: int | None) -> None:
        super().__init__(session, loop, length)
        self._start = start
        if start is not None and loop.epoch_steps is None and not loop.is_over:
            raise uncounted("run.enumerate")

    def _move(self) -> bool:
        session, loop = self._session, self._loop
        session.end_step(loop)
        if session.begin_step(loop) is not None:
            return True
        self._end()
        return False

    def _end(self) -> None:
        self._session.leave_loop(self._loop)

    def _item(self) -> Any:
        loop = self._loop
        payload = loop.current and loop.current.payload
        return payload if self._start is None else (self._start + (loop.index or 0), payload)


class Pass(Steps):
    """The steps of one epoch, inside `run.epochs`."""

    def __init__(self, session: Session, loop: Loop, length: int | None, start: int | None) -> None:
        super().__init__(session, loop, length, start)
        self._data, self._epochs_done = loop.data, loop.epochs_done

    @property
    def _is_whole_loop(self) -> bool:
        return False

    def _is_current(self) -> bool:
        loop = self._loop
        return loop.data is self._data and loop.epochs_done == self._epochs_done and loop.is_open

    def _begin(self) -> None:
        if _is_enumerated(self):
            raise UsageError(
                "enumerate() around run.steps would count from 0 again when the run resumes within "
                "an epoch. Write `for i, batch in run.enumerate(loader)` instead."
            )
        self._loop.pass_has_begun = True
        super()._begin()

    def _end(self) -> None:
        self._session.leave_pass(self._loop, together=True)

    def _leave_early(self) -> None:
        self._session.leave_pass(self._loop, together=False)


def _is_enumerated(steps: Steps) -> bool:
    """An `enumerate` that was made for this loop is among the youngest objects, which are few."""
    young = (one for age in (0, 1) for one in gc.get_objects(age))
    level: list[Any] = [one for one in young if type(one) is enumerate]
    for _ in range(_WRAPPERS):
        frames = (one.gi_frame for one in level if type(one) is GeneratorType and one.gi_running)
        held = [
            *gc.get_referents(*level),
            *(v for frame in filter(None, frames) for v in frame.f_locals.values()),
        ]
        if any(one is steps for one in held):
            return True
        level = [one for one in held if type(one) in (GeneratorType, tuple, zip, map)]
    return False
