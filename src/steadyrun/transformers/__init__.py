"""Hugging Face's `trainer.train`, killed and run again, ends with the same bits."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun.transformers._train import train
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = ["train"]
