"""The side of `steadyrun check` that lives in the user's process, as an observer of its session."""

from steadyrun._check._probe._watch import Probe

__all__ = ["Probe"]
