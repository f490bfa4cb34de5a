"""Config files, command-line overrides, and helpers for nested dicts. None of it needs torch."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun.config._config import Config
    from steadyrun.config._files import read_file
    from steadyrun.config._instantiate import import_object, instantiate
    from steadyrun.config._limits import MAX_DEPTH
    from steadyrun.config._load import load
    from steadyrun.config._overrides import SWEPT_VARIABLE, format_override
    from steadyrun.config._plain import to_plain
    from steadyrun.config._rewrite import rewrite
    from steadyrun.config._save import inline, mark, save
    from steadyrun.config._scalars import read_word
    from steadyrun.config._trees import (
        convert,
        diff,
        flatten,
        leaves,
        mixed_order,
        sort_keys,
        unflatten,
    )
    from steadyrun.config._typed import AMBIGUOUS
else:
    __getattr__, __dir__ = lazy_names(__name__)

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
