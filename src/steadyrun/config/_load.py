"""From a file and a command line to a `Config`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from steadyrun._nested import Tree
from steadyrun._secrets import hide_settings
from steadyrun.config._config import Config
from steadyrun.config._files import parse_text, read_text, unmark, with_bases
from steadyrun.config._interpolate import interpolate
from steadyrun.config._overrides import Overrides, apply_overrides, as_words
from steadyrun.config._plain import plain
from steadyrun.config._trees import leaves
from steadyrun.errors import ConfigError

_USAGE = """Settings and their defaults. Change one with key=value, --key=value or --key value.
+key=value adds a setting, and ++key=value replaces one with a value of another type.
"""


def load(
    path_or_mapping: object,
    overrides: Iterable[str] | Mapping[Any, Any] = (),
    *,
    resolve: bool = True,
) -> Config:
    """Reads a YAML, JSON or TOML file, or copies a mapping, dataclass or Namespace.

    The files that `_base_` names are included, the overrides applied, and then `${...}` is
    resolved and a leftover `???` refused, unless `resolve` is false. `overrides` is a command
    line such as `sys.argv[1:]`, or a mapping. Each follows the type of the value that it
    replaces, and `+key=value` adds a key. `--help` prints the settings and exits.

    Raises ConfigError if the file or an override is wrong.

    >>> _ = Path("config.yaml").write_text("lr: 1e-3\\nlang: en\\nout: runs/${lang}")
    >>> load("config.yaml", ["lang=no", "--lr", "3e-4"])
    {'lr': 0.0003, 'lang': 'no', 'out': 'runs/no'}
    """
    try:
        return _load(path_or_mapping, overrides, resolve)
    except ConfigError as error:
        # The message says where the mistake is; dozens of parser frames would bury it.
        raise error.with_traceback(None) from error.__cause__


def _load(path_or_mapping: object, overrides: Overrides, resolve: bool) -> Config:
    if isinstance(path_or_mapping, str | os.PathLike):
        path = Path(os.path.expanduser(path_or_mapping))
        source, tree = str(path), with_bases(parse_text(read_text(path), path), path)
    else:
        source, tree = "The config", with_bases(_copy(path_or_mapping, resolve), None)
    if not isinstance(overrides, Mapping):
        overrides = as_words(overrides)
        if "--help" in overrides or "-h" in overrides:
            from steadyrun.config._save import inline

            settings = leaves(hide_settings(unmark(tree)))
            print(_USAGE, *(f"{key}={inline(value)}" for key, value in settings), sep="\n  ")
            raise SystemExit(0)
    try:
        tree = apply_overrides(tree, overrides)
        return Config(unmark(interpolate(tree, source) if resolve else tree))
    except ConfigError:
        hide_settings([tree, overrides])  # which tells the message what not to quote
        raise


def _copy(settings: Any, resolve: bool) -> Tree:
    # A branch of an OmegaConf tree may refer to the rest, which the copy will not have.
    is_branch = hasattr(type(settings), "_get_parent") and settings._get_parent() is not None
    tree = plain(settings, resolve=resolve and is_branch)
    if not isinstance(tree, dict):
        raise TypeError(
            "config.load takes a path, mapping, dataclass, Namespace or OmegaConf object, "
            f"not {type(settings).__name__}."
        )
    return tree
