"""Batches as a function of their position."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun._data._attributes import has_state
    from steadyrun._data._copies import Copy, is_small
    from steadyrun._data._feed import Feed, Step
    from steadyrun._data._generators import GENERATORS, get_state, set_state
    from steadyrun._data._order import in_bursts
    from steadyrun._data._parts import Parts
    from steadyrun._data._predict import predict
    from steadyrun._data._source import Context, Drawn, length_of
    from steadyrun._data._workers import STOP_SIGNALS, shield
else:
    __getattr__, __dir__ = lazy_names(__name__)
