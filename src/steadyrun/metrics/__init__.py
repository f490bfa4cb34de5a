"""Running averages and memory figures."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun.metrics._best import Best
    from steadyrun.metrics._history import Row, parse, read_metrics, rows
    from steadyrun.metrics._journal import Journal
    from steadyrun.metrics._means import Means
    from steadyrun.metrics._memory import log_memory, memory_stats
    from steadyrun.metrics._meter import AverageMeter
    from steadyrun.metrics._outlet import Start
    from steadyrun.metrics._pending import Pending, averaged, mean
    from steadyrun.metrics._sinks import Sink, Sinks, checked_sinks
    from steadyrun.metrics._tail import is_unreadable, last_row, last_values
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = ["AverageMeter", "log_memory", "memory_stats"]
