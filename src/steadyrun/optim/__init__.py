"""Parameter groups, learning rates and their schedules, and an average of the weights."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun.optim._accumulate import accumulate
    from steadyrun.optim._clip import clip_grad_norm_
    from steadyrun.optim._ema import EMA
    from steadyrun.optim._groups import build_param_groups, describe_parameters
    from steadyrun.optim._rates import get_lr, set_lr
    from steadyrun.optim._schedules import (
        cosine_lr,
        exponential_lr,
        linear_lr,
        warmup_stable_decay_lr,
    )
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = [
    "EMA",
    "build_param_groups",
    "clip_grad_norm_",
    "cosine_lr",
    "describe_parameters",
    "exponential_lr",
    "get_lr",
    "linear_lr",
    "set_lr",
    "warmup_stable_decay_lr",
]
