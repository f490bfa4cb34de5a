"""Files on other machines."""

from steadyrun.remote._fetch import fetch

__all__ = ["fetch"]
