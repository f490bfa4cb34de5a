"""Acting from within the script's own frames, once control is back there."""

from __future__ import annotations

import pdb
import sys
from collections.abc import Callable
from itertools import count
from types import FrameType
from typing import Any, NoReturn

from steadyrun._check._probe._lookahead import users_frames

_CALLERS = ("lightning", "pytorch_lightning")  # their `training_step` only calls the user's
_INTO_A_HANDLER = 2  # instructions; its first makes the exception the one that is being handled


def debug_the_next_line(*, in_trainer: bool, leave: Callable[[], NoReturn]) -> None:
    """Under a trainer, that is the first line of `training_step`. Quitting calls `leave`."""

    class Debugger(pdb.Pdb):
        def set_quit(self) -> None:  # it would raise an error, which the script may catch
            sys.stdout.flush()
            leave()

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        if event != "line":
            return on_line
        debugger = Debugger(nosigint=True)
        debugger.set_trace(frame)
        return debugger.trace_dispatch(frame, event, argument)

    def on_call(frame: FrameType, *_: Any) -> Any:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_the_step = frame.f_code.co_name == "training_step" and package not in _CALLERS
        return on_line if in_trainer and is_the_step else None

    for frame in () if in_trainer else users_frames():
        frame.f_trace = on_line
    sys.settrace(on_call)


def when_handled(action: Callable[[BaseException | None], object]) -> None:
    """Act before the script handles the exception that is unwinding, which shows only by then.

    If there proves to be none, `action` gets None.
    """
    instructions = count(1)

    def on_event(frame: FrameType, event: str, argument: Any) -> Any:
        error = argument[1] if event == "exception" else sys.exc_info()[1]
        if error is None and (event != "opcode" or next(instructions) < _INTO_A_HANDLER):
            return on_event
        sys.settrace(None)
        return action(error)

    for frame in users_frames():
        frame.f_trace, frame.f_trace_opcodes = on_event, True
    sys.settrace(lambda *_: None)
