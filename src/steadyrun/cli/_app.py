"""The table of commands, and the way from an expected error to a sentence and an exit status."""

from __future__ import annotations

import atexit
import functools
import gc
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

import steadyrun
from steadyrun.cli._output import FAILURE, WRONG_CALL, fail, wrong_call
from steadyrun.errors import ConfigError, SteadyrunError

# In the order of `--help`. The command NAME is the function of that name, in the module `_NAME`
# unless it shares one.
_COMMANDS = (
    *("check", "replay", "sweep"),
    *("ls", "show", "diff", "summary", "plot", "report", "verify"),
    "rollback",
    *("export", "pull", "push"),
)
_SHARED_MODULES = {"pull": "transfer", "push": "transfer"}
# In `steadyrun check python train.py --lr 1`, the flags after `python` are not ours.
_TAKE_A_COMMAND_LINE = {"check"}


def main(args: Sequence[str] | None = None) -> None:
    """Run the command, and exit with its status."""
    atexit.register(gc.freeze)  # collecting the imported modules at exit is a fifth of a short call
    words = list(sys.argv[1:] if args is None else args)
    # Typer inspects every command that it is given, so a plain call gets only its own.
    names = words[:1] if words and words[0] in _COMMANDS else list(_COMMANDS)
    app = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_steadyrun)
    for name in names:
        module = importlib.import_module(f"steadyrun.cli._{_SHARED_MODULES.get(name, name)}")
        settings = {"allow_interspersed_args": name not in _TAKE_A_COMMAND_LINE}
        app.command(name, context_settings=settings)(_without_traceback(getattr(module, name)))
    app(words, prog_name="steadyrun")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"steadyrun {steadyrun.__version__}")
        raise typer.Exit


def _steadyrun(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """See, compare, verify and move PyTorch runs, and prove that a script resumes exactly.

    Exit status: 0 success, 1 a finding or a failure, 2 a wrong call.

    For examples: steadyrun COMMAND --help
    """


def _refuse_addresses(arguments: dict[str, object]) -> None:
    for name, value in arguments.items():
        if isinstance(value, os.PathLike) and ":" in os.fspath(value):
            from steadyrun._folder import refuse_address

            repairs = {
                "run": "Copy it here first: steadyrun pull {} FOLDER",
                "root": "Name a folder, and set STEADYRUN_MIRROR={}",
            }
            with wrong_call():
                refuse_address(value, repairs.get(name, "Name one here, and copy it yourself."))


def _without_traceback(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def guarded(**arguments: object) -> None:
        try:
            _refuse_addresses(arguments)
            command(**arguments)
            sys.stdout.flush()
        except BrokenPipeError:
            raise  # as in `steadyrun ls | head`; Typer leaves quietly
        except ConfigError as error:
            fail(error, WRONG_CALL)
        except SteadyrunError as error:
            fail(error, FAILURE)
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            fail(f"{place}{error.strerror}." if error.strerror else error, FAILURE)

    return guarded
