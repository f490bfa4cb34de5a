"""The step protocol: restore, seed, report, agree, save, stop."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun._session._exit import leave
    from steadyrun._session._history import uncounted
    from steadyrun._session._loop import Data, Loop, Plan
    from steadyrun._session._observer import Observer
    from steadyrun._session._observers import usual_observers
    from steadyrun._session._options import (
        Cadence,
        Options,
        count,
        duration,
        mirror_address,
        patterns,
        plain_config,
    )
    from steadyrun._session._session import Session
    from steadyrun._session._slurm import requeue_job
else:
    __getattr__, __dir__ = lazy_names(__name__)

# A command that starts the user's script may name an `Observer` class here, as `check` does.
OBSERVER_VARIABLE = "STEADYRUN_PRIVATE_OBSERVER"
