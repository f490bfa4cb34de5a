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
    from steadyrun.dist._gradients import average_gradients
    from steadyrun.dist._group import cleanup, init
    from steadyrun.dist._mean import mean
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {"average_gradients": "_gradients", "cleanup": "_group", "init": "_group", "mean": "_mean"},
    )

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
