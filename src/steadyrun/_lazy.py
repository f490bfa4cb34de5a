"""Names that load on first use, so that importing a package does not import torch."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # importing `typing` would double the time of `import steadyrun`
if TYPE_CHECKING:
    from collections.abc import Callable


def lazy_names(
    package: str, homes: dict[str, str]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`.

    `homes` maps each name to the submodule that defines it, or to "" if it is a submodule itself.
    """

    def get(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home = f"{package}.{homes[name] or name}"
        __import__(home)
        value = getattr(sys.modules[home], name) if homes[name] else sys.modules[home]
        setattr(sys.modules[package], name, value)
        return value

    def names() -> list[str]:
        return sorted({*vars(sys.modules[package]), *homes})

    return get, names
