"""Steps of a fixed number of batches, whose bits do not depend on how many ranks share them."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun._microbatches._models import Trained
    from steadyrun._microbatches._refusals import refuse_what_would_differ
    from steadyrun._microbatches._step import MicroStep, under_way
else:
    __getattr__, __dir__ = lazy_names(__name__)
