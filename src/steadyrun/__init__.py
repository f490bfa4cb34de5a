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
        metrics,
        optim,
        paths,
        remote,
        schedule,
        seeding,
        sequences,
        shell,
        timing,
        viz,
    )
    from steadyrun.checkpoint._weights import load_weights
    from steadyrun.data._predict import predict
    from steadyrun.errors import Stopped
    from steadyrun.metrics._history import read_metrics
    from steadyrun.optim._accumulate import accumulate
    from steadyrun.run._run import Run
    from steadyrun.run._summary import read_runs
    from steadyrun.run._tracked import per_rank, state, trainable
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "Run": "run._run",
            "Stopped": "errors",
            "accumulate": "optim._accumulate",
            "load_weights": "checkpoint._weights",
            "per_rank": "run._tracked",
            "predict": "data._predict",
            "read_metrics": "metrics._history",
            "read_runs": "run._summary",
            "state": "run._tracked",
            "trainable": "run._tracked",
            "checkpoint": "",
            "config": "",
            "console": "",
            "device": "",
            "dist": "",
            "errors": "",
            "metrics": "",
            "optim": "",
            "paths": "",
            "remote": "",
            "schedule": "",
            "seeding": "",
            "sequences": "",
            "shell": "",
            "timing": "",
            "viz": "",
        },
    )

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
    "viz",
]
