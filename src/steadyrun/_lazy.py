"""Names that load on first use, so that importing a package does not import torch."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # importing `typing` would double the time of `import steadyrun`
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def lazy_names(package: str) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, for what it imports under `if TYPE_CHECKING:`."""
    module = sys.modules[package]
    homes: dict[str, str] = {}

    def get(name: str) -> object:
        if not homes and not name.startswith("__"):
            homes.update(_declared(module.__loader__.get_source(package)))  # type: ignore[union-attr]
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home = homes[name]
        if home == package:  # a submodule, which importing makes an attribute
            __import__(f"{package}.{name}")
        else:
            setattr(module, name, getattr(__import__(home, fromlist=[name]), name))
        return vars(module)[name]

    return get, lambda: sorted(getattr(module, "__all__", ()))


def loaded_types(module: str, *names: str) -> tuple[type[Any], ...]:
    """For `isinstance` with no import: a module that is not loaded has made no objects."""
    found = (getattr(sys.modules.get(module), name, None) for name in names)
    return tuple(kind for kind in found if kind is not None)


def _declared(source: str) -> dict[str, str]:
    import ast

    [block] = [node for node in ast.parse(source).body if isinstance(node, ast.If)]
    imports = [node for node in block.body if isinstance(node, ast.ImportFrom)]
    return {alias.name: str(node.module) for node in imports for alias in node.names}
