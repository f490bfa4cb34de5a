"""Running other programs, never through a shell."""

import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence

from steadyrun._secrets import hide, hide_command
from steadyrun.errors import CommandError

__all__ = ["run"]


class _CommandFailed(subprocess.CalledProcessError, CommandError):
    def __str__(self) -> str:
        code = self.returncode
        ending = f"was killed by signal {-code}" if code < 0 else f"failed with status {code}"
        said = f":\n{self.stderr.strip()}" if self.stderr.strip() else "."
        return hide(f"`{shlex.join(hide_command(self.cmd))}` {ending}{said}")


def run(
    argv: Sequence[str | os.PathLike[str] | int | float],
    check: bool = True,
    *,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> subprocess.CompletedProcess[str]:
    r"""Run a program with these exact arguments, and capture its output as text.

    With `check`, a non-zero status raises an `errors.CommandError` that is also a
    `subprocess.CalledProcessError`, with `cmd`, `returncode` and `stderr`. A program that cannot
    start, or outlasts `timeout` seconds, is always a `CommandError`. `env` adds to this process's
    variables. The program gets no input.

    >>> run(["echo", "a; $HOME *"]).stdout
    'a; $HOME *\n'
    """
    words = _words(argv)
    try:
        done = subprocess.run(
            words,
            cwd=cwd,
            env=None if env is None else {**os.environ, **env},
            timeout=timeout,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        raise CommandError(f"`{shlex.join(words)}` could not be started: {error}.") from error
    except subprocess.TimeoutExpired as error:
        raise CommandError(f"`{shlex.join(words)}` was killed after {timeout} s.") from error
    if check and done.returncode:
        raise _CommandFailed(done.returncode, words, done.stdout, done.stderr)
    return done


def _words(argv: Sequence[object]) -> list[str]:
    if isinstance(argv, str | bytes) or not isinstance(argv, Sequence):
        raise TypeError(f"argv must be a list such as ['ls', '-l', path], but is {argv!r}.")
    if not argv:
        raise ValueError("argv is empty. Its first item must name the program.")
    for word in argv:
        if not isinstance(word, str | os.PathLike | int | float):
            raise TypeError(f"Arguments must be text, paths or numbers, but {argv!r} has {word!r}.")
    return [os.fsdecode(word) if isinstance(word, os.PathLike) else str(word) for word in argv]
