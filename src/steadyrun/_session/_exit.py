"""The ways out of a `with Run(...)` block, and what each leaves in the folder."""

from __future__ import annotations

import warnings
from contextlib import suppress

from steadyrun._session._agreement import Wishes
from steadyrun._session._attempt import Attempt
from steadyrun._session._loop import Loop
from steadyrun._session._resume import Resume
from steadyrun._session._signals import INTERRUPT
from steadyrun.errors import Stopped


def leave(
    attempt: Attempt,
    resume: Resume | None,
    loop: Loop | None,
    wishes: Wishes,
    error: BaseException | None,
) -> None:
    clean = error is None or (isinstance(error, SystemExit) and not error.code)
    if loop is not None and loop.stopped_by and (clean or not isinstance(error, Exception)):
        attempt.end("stopped", loop.stopped_by, requeue=isinstance(error, Stopped))
    elif not clean or (loop is not None and not loop.is_complete):
        _leave_alone(attempt, error)
    else:
        try:
            if loop is not None and attempt.team.connected:
                asked = attempt.team.exchange(wishes)
                if any(one.save for one in asked):
                    loop.save_again(keep=any(one.keep for one in asked))
            signal = _last_words(attempt, resume)
        except BaseException as failure:
            attempt.abort(failure)
            raise
        # A signal that came too late for the loop must still end the script: a next fold may wait.
        finished = loop is not None or attempt.found.meta is None
        attempt.end("finished" if finished else None, signal, requeue=signal != INTERRUPT)
        if signal is not None:
            raise KeyboardInterrupt if signal == INTERRUPT else Stopped(signal)


def _last_words(attempt: Attempt, resume: Resume | None) -> str | None:
    """Write what was logged outside the loop, and return any rank's stop signal."""
    reporter, team = attempt.reporter, attempt.team
    mine = (bool(reporter.pending.values), attempt.signals.received)
    views = team.exchange(mine) if team.connected else [mine]
    if any(logged for logged, _ in views):
        if not reporter.is_open and team.connected:  # no loop ran: this is an evaluation script
            meta = attempt.found.meta if resume is None else resume.meta
            rows = reporter.pending.values
            if meta is not None and resume is None and 0 in rows:
                rows[meta.step] = rows.pop(0)
            reporter.open(meta)
        reporter.flush()
    reporter.seal()
    return next((signal for _, signal in views if signal), None)


def _leave_alone(attempt: Attempt, error: BaseException | None) -> None:
    """The other ranks may be anywhere, so this runs no collective."""
    if attempt.team.size == 1 and attempt.reporter.is_open:
        with suppress(RuntimeError):  # the device may be what has failed
            attempt.reporter.flush()  # the steps before a crash often explain it
    attempt.abort(error)
    if error is None:
        if attempt.saver.fatal is not None:
            raise attempt.saver.fatal
        warnings.warn(
            f"The loop was left with `break` during step {attempt.step + 1}, so nothing new was "
            "saved, and a rerun goes on from the last checkpoint. To end early, call run.finish().",
            RuntimeWarning,
            stacklevel=4,
        )
