"""What `steadyrun sweep` does. It has no public Python names, and imports no torch."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun._sweep._arrays import Array, find_queued, sbatch_options, submit_arrays
    from steadyrun._sweep._local import LocalRunner
    from steadyrun._sweep._state import CLAIM, OUTPUT, summary_or_none
    from steadyrun._sweep._sweep import Entry, Sweep
else:
    __getattr__, __dir__ = lazy_names(__name__)
