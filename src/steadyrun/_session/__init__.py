"""The step protocol: restore, seed, report, agree, save, stop."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun._session._agreement import Wishes
    from steadyrun._session._attempt import Attempt
    from steadyrun._session._exit import leave
    from steadyrun._session._loop import Loop
    from steadyrun._session._options import (
        Cadence,
        Options,
        count,
        duration,
        patterns,
        plain_config,
    )
    from steadyrun._session._probe import left_unseen, watch
    from steadyrun._session._probe._orders import HASHED, Orders
    from steadyrun._session._resume import Resume
    from steadyrun._session._slurm import requeue_job
else:
    __getattr__, __dir__ = lazy_names(__name__)
