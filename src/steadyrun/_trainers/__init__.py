"""What the ways in for other libraries' trainers have in common."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun._trainers._driver import Driver, RolledBack, require_a_run
    from steadyrun._trainers._foreign import Patches, require_known
    from steadyrun._trainers._state import Callbacks, Generators, Settings, unique_names
else:
    __getattr__, __dir__ = lazy_names(__name__)
