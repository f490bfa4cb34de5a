"""The side of `steadyrun check` that lives in the user's process.

Without the check's variable, the hooks change nothing.
"""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadyrun._session._probe._orders import Orders

if TYPE_CHECKING:
    from steadyrun._session._agreement import Wishes
    from steadyrun._session._attempt import Attempt
    from steadyrun._session._loop import Loop
    from steadyrun._session._options import Options
    from steadyrun._session._probe._watch import Watch

_stand_ins: dict[Path, Path] = {}  # the scratch folder for each that the script has asked for
_loops = count(1)
_recording: dict[Attempt, Watch] = {}


def redirect(options: Options) -> Options:
    """Keep a run away from its real folder and its sinks, and from whatever watches the clock."""
    orders = Orders.received()
    if orders is None:
        return options
    scratch = orders.scratch_for(next(iter(_stand_ins), options.dir))
    folder = _stand_ins.setdefault(options.dir, scratch / orders.story / str(len(_stand_ins)))
    orders.tell("open", asked=str(options.dir), scratch=str(scratch))
    parent = options.fork_from
    for real, stand_in in _stand_ins.items():  # a second phase may fork from the first
        if parent is not None and parent.is_relative_to(real) and real != options.dir:
            parent = stand_in / parent.relative_to(real)
    return replace(options, dir=folder, fork_from=parent, log_to=[], time_limit=None, watchdog=None)


def watch(attempt: Attempt, loop: Loop, wishes: Wishes) -> Generator[Any, None, None]:
    """The loop's batches."""
    orders = Orders.received()
    if orders is None:
        return loop.run()
    from steadyrun._session._probe._watch import Watch

    attempt.deadline = None  # Slurm's time limit
    watcher = Watch(orders, attempt, loop, wishes)
    if next(_loops) != orders.loop:
        return watcher.let_pass()
    _recording[attempt] = watcher
    return watcher.record()


def left_unseen(attempt: Attempt, error: BaseException | None) -> None:
    """Catch a script that has left its loop unseen, as through `islice`, at its block's end."""
    if error is None and attempt in _recording and _recording[attempt].has_begun:
        _recording[attempt].halt("break")
