"""`steadyrun export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from steadyrun.cli._output import WRONG_CALL, Json, fail, print_json, say, wrong_call
from steadyrun.errors import ChoiceError


def export(
    source: Annotated[
        str, typer.Argument(help="A run, its mirror, a checkpoint, or another tool's file.")
    ],
    target: Annotated[
        Path, typer.Argument(help="A .safetensors file, or a folder in Hugging Face's layout.")
    ],
    at: Annotated[str, typer.Option(metavar="last|best|STEP", help="Which checkpoint.")] = "last",
    name: Annotated[str | None, typer.Option(help="Which of several models, such as ema.")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="Convert the floating-point tensors, such as to bfloat16.")
    ] = None,
    prefix: Annotated[
        str, typer.Option(help="Take only the keys under this, such as encoder.")
    ] = "",
    as_json: Json = False,
) -> None:
    """Write one model's weights as safetensors, for other tools to load.

    \b
    Examples:
      steadyrun export runs/digits model.safetensors
      steadyrun export runs/digits release --at best --name ema --dtype bfloat16
    """
    from steadyrun import checkpoint
    from steadyrun._secrets import hide

    try:
        with wrong_call():
            path = checkpoint.export(source, target, at=at, name=name, dtype=dtype, prefix=prefix)
    except ChoiceError as error:
        fail(str(error).replace(" name=", " --name").replace(" dtype=", " --dtype "), WRONG_CALL)
    if as_json:
        print_json({"source": hide(source), "target": path})
    else:
        say(f"Wrote {path}")
