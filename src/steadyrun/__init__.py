"""Keep your own PyTorch loop. Kill it, run it again, and it ends with the same bits."""

from steadyrun._lazy import lazy_names

__version__ = "0.1.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun import (
        checkpoint,
        config,
        console,
        device,
        dist,
        errors,
        lightning,
        metrics,
        optim,
        paths,
        remote,
        schedule,
        seeding,
        sequences,
        shell,
        timing,
        transformers,
        viz,
    )
    from steadyrun._data import predict
    from steadyrun._report import read_runs
    from steadyrun._run import Run
    from steadyrun._tracking import per_rank, state, trainable
    from steadyrun.checkpoint import load_weights
    from steadyrun.errors import Stopped
    from steadyrun.metrics import read_metrics
    from steadyrun.optim import accumulate
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = [
    "Run",
    "Stopped",
    "accumulate",
    "checkpoint",
    "config",
    "console",
    "device",
    "dist",
    "errors",
    "lightning",
    "load_weights",
    "metrics",
    "optim",
    "paths",
    "per_rank",
    "predict",
    "read_metrics",
    "read_runs",
    "remote",
    "schedule",
    "seeding",
    "sequences",
    "shell",
    "state",
    "timing",
    "trainable",
    "transformers",
    "viz",
]
