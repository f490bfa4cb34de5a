"""Running averages and memory figures."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun.metrics._memory import log_memory, memory_stats
    from steadyrun.metrics._meter import AverageMeter
else:
    __getattr__, __dir__ = lazy_names(
        __name__, {"AverageMeter": "_meter", "log_memory": "_memory", "memory_stats": "_memory"}
    )

__all__ = ["AverageMeter", "log_memory", "memory_stats"]
