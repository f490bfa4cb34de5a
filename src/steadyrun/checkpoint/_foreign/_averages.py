"""Where a module's state dict keeps averaged weights, often beside the live ones."""

from pathlib import Path

from steadyrun.checkpoint._foreign._layout import is_ema
from steadyrun.checkpoint._foreign._outline import Weights, under
from steadyrun.errors import CheckpointError

# A holder is known by its counters: torch's `AveragedModel`, and ema-pytorch's `EMA`.
_HOLDERS = {("n_averaged",): "module.", ("initted", "step"): "ema_model."}


def holders(state: Weights) -> dict[str, str]:
    """The prefix of each holder, with the prefix of the average within it."""
    stems = dict.fromkeys(key[: key.rfind(".") + 1] for key in state)
    return {
        stem: child
        for stem in stems
        for counters, child in _HOLDERS.items()
        if all(stem + counter in state for counter in counters)
    }


def averages_within(state: Weights) -> dict[str, Weights]:
    """The state of each holder, or else of each child such as `self.model_ema`, by its name."""
    children = dict.fromkeys(key[: key.find(".") + 1] for key in state)
    stems = holders(state) or filter(is_ema, children)
    return {stem.removesuffix("."): under(stem, state) for stem in stems}


def without_holder(state: Weights, origin: Path) -> Weights:
    """Only the average, without counters or live weights."""
    for stem, child in holders(state).items():
        if all(key.startswith(stem) for key in state):
            if averages := under(stem + child, state):
                return averages
            raise CheckpointError(
                f"The EMA in {origin} holds no averaged weights yet. Use a later checkpoint, or "
                "leave out name= for the live weights."
            )
    return under("ema_model.", state) or state
