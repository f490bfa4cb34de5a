"""Helpers for several processes, under torchrun or srun. Each also works in a lone process."""

from steadyrun._lazy import lazy_names
from steadyrun.dist._hosts import first_host
from steadyrun.dist._ranks import (
    get_rank,
    get_world_size,
    is_initialized,
    is_main_process,
    rank_zero_only,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun.dist._broadcast import broadcast
    from steadyrun.dist._gradients import average_gradients
    from steadyrun.dist._group import cleanup, init
    from steadyrun.dist._launcher import in_srun_terminal, srun_tasks
    from steadyrun.dist._layout import Layout, declare
    from steadyrun.dist._mean import mean
    from steadyrun.dist._ranks import has_peers
    from steadyrun.dist._split_models import ddp_groups, find_splits, layout_for_any_model
    from steadyrun.dist._team import Failure, Team, attempt, unwrap
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = [
    "average_gradients",
    "cleanup",
    "first_host",
    "get_rank",
    "get_world_size",
    "init",
    "is_initialized",
    "is_main_process",
    "mean",
    "rank_zero_only",
]
