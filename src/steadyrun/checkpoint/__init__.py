"""Save, load, find and export checkpoints, ours and other tools'."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun.checkpoint._export import export
    from steadyrun.checkpoint._find import find, find_last_version
    from steadyrun.checkpoint._reader import load
    from steadyrun.checkpoint._strip import strip_wrappers
    from steadyrun.checkpoint._writer import save
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "export": "_export",
            "find": "_find",
            "find_last_version": "_find",
            "load": "_reader",
            "save": "_writer",
            "strip_wrappers": "_strip",
        },
    )

__all__ = ["export", "find", "find_last_version", "load", "save", "strip_wrappers"]
