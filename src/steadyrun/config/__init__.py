"""Config files, command-line overrides, and helpers for nested dicts. None of it needs torch."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun.config._config import Config
    from steadyrun.config._instantiate import import_object, instantiate
    from steadyrun.config._load import load
    from steadyrun.config._plain import to_plain
    from steadyrun.config._rewrite import rewrite
    from steadyrun.config._save import save
    from steadyrun.config._trees import convert, diff, flatten, sort_keys, unflatten
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "Config": "_config",
            "convert": "_trees",
            "diff": "_trees",
            "flatten": "_trees",
            "import_object": "_instantiate",
            "instantiate": "_instantiate",
            "load": "_load",
            "rewrite": "_rewrite",
            "save": "_save",
            "sort_keys": "_trees",
            "to_plain": "_plain",
            "unflatten": "_trees",
        },
    )

__all__ = [
    "Config",
    "convert",
    "diff",
    "flatten",
    "import_object",
    "instantiate",
    "load",
    "rewrite",
    "save",
    "sort_keys",
    "to_plain",
    "unflatten",
]
