"""The objects that a checkpoint holds: an adapter for each kind, and the registry of them."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun._tracking._ddp import Wrapper, wrappers_of
    from steadyrun._tracking._registry import DATA, DDP, Registry
    from steadyrun._tracking._tracked import per_rank, state, trainable
else:
    __getattr__, __dir__ = lazy_names(__name__)
