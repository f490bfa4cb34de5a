"""A `pathlib.Path` with formats for messages."""

from __future__ import annotations

import os
import pathlib
import re
from typing import TYPE_CHECKING

from steadyrun._wording import abridged

if TYPE_CHECKING:
    _ConcretePath = pathlib.Path
else:
    _ConcretePath = type(pathlib.Path())  # before Python 3.12, `Path` itself cannot be subclassed

StrPath = str | os.PathLike[str]


class Path(_ConcretePath):
    """A `pathlib.Path` with `+`, `-` and three more formats.

    `path + "_x"` appends text, and `path - base` is the path relative to `base`. The formats:

    - `link`: a file URI, which terminals make clickable. For a missing path, also the nearest
      existing folder and the first ten names in it.
    - `exists`: the URI, followed by "does not exist" if that is so.
    - `last2`, or any other count: the last parts of the path.

    `write_json` and `config.save` store it as plain text.

    >>> path = Path("/a/b/c.txt")
    >>> f"{path:last2}", str(path + ".bak"), str(path - "/a")
    ('b/c.txt', '/a/b/c.txt.bak', 'b/c.txt')
    >>> f"{Path('/no such/file'):exists}"
    'file:///no%20such/file does not exist'
    """

    __slots__ = ()

    def __add__(self, text: str) -> Path:
        return Path(str(self) + text) if isinstance(text, str) else NotImplemented

    def __sub__(self, base: StrPath) -> Path:
        return self.relative_to(base) if isinstance(base, str | os.PathLike) else NotImplemented

    def __format__(self, spec: str) -> str:
        if spec in ("link", "exists"):
            full = pathlib.Path(os.path.abspath(self))
            if os.path.exists(full):
                return full.as_uri()
            missing = f"{full.as_uri()} does not exist"
            return f"{missing}; {_nearest_folder(full)}" if spec == "link" else missing
        if last := re.fullmatch(r"last([1-9][0-9]*)", spec):
            return str(pathlib.PurePath(*self.parts[-int(last[1]) :]))
        try:
            return format(str(self), spec)
        except ValueError:
            raise ValueError(
                f"A Path has no format {spec!r}. Use 'link', 'exists', 'last' with a count "
                "such as 'last2', or a format for text such as '>20'."
            ) from None

    def is_json(self) -> bool:
        """Whether the name ends in `.json`, in any letter case."""
        return self.suffix.lower() == ".json"

    def is_yaml(self) -> bool:
        """Whether the name ends in `.yaml` or `.yml`, in any letter case."""
        return self.suffix.lower() in (".yaml", ".yml")


def _nearest_folder(missing: pathlib.Path) -> str:
    folder = next(filter(os.path.isdir, missing.parents), missing.parent)
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        return f"{folder.as_uri()} cannot be listed ({error.strerror})"
    return f"{folder.as_uri()} holds {abridged(map(repr, names), 10) or 'nothing'}"
