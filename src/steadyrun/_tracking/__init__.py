"""The objects that a checkpoint holds: an adapter for each kind, and the registry of them."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun._tracking._companions import Companion
    from steadyrun._tracking._ddp import Wrapper, wrappers_of
    from steadyrun._tracking._markers import per_rank, state, trainable
    from steadyrun._tracking._parallel import Spread
    from steadyrun._tracking._registry import Registry
    from steadyrun._tracking._stored import DATA, DDP
else:
    __getattr__, __dir__ = lazy_names(__name__)
