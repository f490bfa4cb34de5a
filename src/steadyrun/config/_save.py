"""Writing YAML that reads back the same, here and in `yaml.safe_load`."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import Any

import yaml

from steadyrun._nested import map_atoms
from steadyrun.config._files import is_read_as_yaml
from steadyrun.config._limits import MAX_BYTES, expand
from steadyrun.config._plain import to_plain
from steadyrun.config._scalars import Verbatim, is_special, read_word
from steadyrun.config._tags import STANDARD
from steadyrun.errors import ConfigError
from steadyrun.paths import atomic_write

# Text that a YAML 1.2 reader, or the override parser, would take for something else.
_LOOKALIKE = re.compile(r"None|[-+]?\.?[0-9][0-9_.]*([eE][-+]?[0-9]+)?|0o[0-7]+")


def save(config: object, path: str | os.PathLike[str]) -> None:
    """Writes `to_plain(config)` as YAML, atomically, so that `load` gives it back unchanged.

    >>> from steadyrun.config import load
    >>> save({"lr": 1e-5, "tag": "1e-3", "command": "echo ${HOME}"}, "config.yaml")
    >>> load("config.yaml")
    {'lr': 1e-05, 'tag': '1e-3', 'command': 'echo ${HOME}'}
    """
    require_yaml(Path(path))
    tree = to_plain(config)
    if not isinstance(tree, dict):
        raise TypeError(
            "`config` must be a mapping, dataclass, Namespace or OmegaConf object, "
            f"not {type(config).__name__}."
        )
    data = dump(mark(expand(tree, str(path)))).encode()
    if len(data) > MAX_BYTES:
        raise ConfigError(
            f"{path}: the config takes {len(data):,} bytes, and `load` reads at most "
            f"{MAX_BYTES:,}. Keep bulk data in a file of its own."
        )
    atomic_write(os.path.expanduser(path), data)


def require_yaml(path: Path) -> None:
    if not is_read_as_yaml(path):
        raise ValueError(f"{path}: only YAML can be written. Use a name that ends in .yaml.")


def mark(tree: object) -> Any:
    """`tree` with `Verbatim` in place of the text that `load` would act on."""
    return map_atoms(tree, lambda v: Verbatim(v) if isinstance(v, str) and is_special(v) else v)


def dump(tree: object, *, flow: bool = False) -> str:
    text: str = yaml.dump(
        tree,
        Dumper=_Dumper,
        default_flow_style=flow,
        sort_keys=False,
        allow_unicode=True,
        width=sys.maxsize,
    )
    return text


def inline(value: object) -> str:
    """`value` on one line, in a form that is also valid inside brackets."""
    return dump([value], flow=True).strip()[1:-1]


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_data(self, data: object) -> yaml.Node:
        if not isinstance(data, str):
            return super().represent_data(data)
        style = None
        if not data.isprintable():
            style = '"'  # the only style in which every character survives, on one line
        elif is_special(data) or read_word(data) != data or _LOOKALIKE.fullmatch(data):
            style = "'"
        return yaml.ScalarNode(STANDARD + "str", data, style=style)

    def resolve(self, kind: object, value: object, implicit: object) -> Any:
        # PyYAML writes a tag out when it differs from the one that a reader would infer.
        if isinstance(value, Verbatim):
            return None
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
