"""The side of `steadyrun replay` that lives in the user's process, as a session's observer."""

from steadyrun._check._inspector._inspector import Inspector

__all__ = ["Inspector"]
