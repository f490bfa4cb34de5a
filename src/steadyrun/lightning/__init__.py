"""Lightning's `trainer.fit`, killed and run again, ends with the same bits."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun.lightning._fit import fit
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = ["fit"]
