"""`steadyrun pull` and `steadyrun push`."""

from __future__ import annotations

import threading
import time
from typing import Annotated

import typer
from rich import filesize

from steadyrun._wording import counted
from steadyrun.cli._output import Json, console, fail, print_json, say, warn, wrong_call

At = Annotated[
    str | None,
    typer.Option(
        metavar="last|best|STEP",
        help="Copy only this checkpoint, with the config, metrics and log.",
        show_default=False,
    ),
]

_SECONDS_A_LINE = 30
_BARS = 5


def pull(
    source: Annotated[str, typer.Argument(help="A run: a folder, HOST:PATH or s3://BUCKET/PATH.")],
    dest: Annotated[str, typer.Argument(help="The copy's own folder, on this machine.")],
    at: At = None,
    as_json: Json = False,
) -> None:
    """Copy a run to this machine, also while it is running.

    Only complete, verified checkpoints arrive, and the copy resumes exactly.

    Repeat it to get what is new, or after an interruption.

    It never overwrites a different or live run, or the copy's own work.

    \b
    Examples:
      steadyrun pull cluster:runs/digits runs/digits
      steadyrun pull s3://bucket/digits runs/digits --at best
    """
    _copy("pull", source, dest, at, as_json)


def push(
    source: Annotated[str, typer.Argument(help="A run's folder, on this machine.")],
    dest: Annotated[
        str, typer.Argument(help="The copy's own folder, HOST:PATH or s3://BUCKET/PATH.")
    ],
    at: At = None,
    as_json: Json = False,
) -> None:
    """Copy a run from this machine, also while it is running.

    Only complete, verified checkpoints arrive, and the copy resumes exactly.

    Repeat it to send what is new, or after an interruption.

    It never overwrites a different or live run, or the copy's own work.

    \b
    Examples:
      steadyrun push runs/digits cluster:runs/digits
      steadyrun push runs/digits s3://bucket/digits --at last
    """
    _copy("push", source, dest, at, as_json)


def _copy(command: str, source: str, dest: str, at: str | None, as_json: bool) -> None:
    from steadyrun._secrets import hide
    from steadyrun._store import FolderStore, open_store
    from steadyrun.remote import transfer

    with wrong_call():
        stores = open_store(source), open_store(dest)
        here, other = (stores[1], "push") if command == "pull" else (stores[0], "pull")
        if not isinstance(here, FolderStore):
            raise ValueError(
                f"`{command}` needs a folder on this machine where {here.address!r} is. Did you "
                f"mean `{other}`? A folder with a colon in its name is written with ./ in front."
            )
        with _Display() as display:
            outcome = transfer(*stores, at, display)

    source, dest = hide(source), hide(dest)
    for message in (*outcome.warnings, *outcome.problems):
        warn(message)
    if as_json:
        print_json({"source": source, "dest": dest, "bytes": display.moved} | vars(outcome))
    elif outcome.checkpoint is not None or not outcome.problems:
        say(_summary(dest, outcome.copied, outcome.checkpoint))
    if outcome.problems:
        copied = outcome.copied or outcome.present
        fail(f"{source} is damaged. {'The rest' if copied else 'Nothing'} was copied.")


def _summary(dest: str, copied: list[int], checkpoint: int | None) -> str:
    if checkpoint is None:
        return f"Copied the run to {dest}. It has no checkpoint yet."
    news = f"Copied {counted(len(copied), 'checkpoint')}" if copied else "No new checkpoint"
    return f"{news}. {dest} resumes from step {checkpoint:,}."


class _Display:
    """On stderr: a bar for each checkpoint on a terminal, and now and then a line in a file."""

    def __init__(self) -> None:
        from rich import progress

        self._console = console(stderr=True)
        self._plain = not self._console.is_interactive
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
        )
        self._lock = threading.Lock()
        self._said = time.monotonic()
        self.moved = 0

    def __enter__(self) -> _Display:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bars.live.is_started:
            self._bars.stop()

    def begin(self, what: str, size: int) -> None:
        for task in self._bars.task_ids[:-_BARS]:  # each new one draws them all
            self._bars.remove_task(task)
        self._bars.add_task(what, total=size, visible=size > 0)
        if self._plain:
            self._say(f"Copying {what} ({filesize.decimal(size)} to move)")
        else:
            self._bars.start()  # only now: it would draw over ssh's question for a password

    def advance(self, count: int) -> None:
        with self._lock:
            task = self._bars.tasks[-1]
            self.moved += count
            self._bars.advance(task.id, count)
            if self._plain and time.monotonic() - self._said >= _SECONDS_A_LINE:
                done, size = (filesize.decimal(int(n or 0)) for n in (task.completed, task.total))
                self._say(f"  {done} of {size}")

    def _say(self, line: str) -> None:
        self._said = time.monotonic()
        self._console.print(line)
