"""Looking at the images and clips that a model is fed."""

from steadyrun.viz._grid import save_grid
from steadyrun.viz._normalize import denormalize

__all__ = ["denormalize", "save_grid"]
