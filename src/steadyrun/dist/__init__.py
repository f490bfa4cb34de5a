"""Helpers for several processes, under torchrun or srun. Each also works in a lone process."""

from steadyrun.dist._ranks import (
    get_rank,
    get_world_size,
    is_initialized,
    is_main_process,
    rank_zero_only,
)

__all__ = [
    "get_rank",
    "get_world_size",
    "is_initialized",
    "is_main_process",
    "rank_zero_only",
]
