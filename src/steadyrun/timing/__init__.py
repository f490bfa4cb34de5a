"""Durations, timers, and an end for a process that hangs."""

from steadyrun.timing._deadline import Deadline, exit_after
from steadyrun.timing._durations import eta, format_duration, parse_duration
from steadyrun.timing._timer import Timer, timed

__all__ = ["Timer", "eta", "exit_after", "format_duration", "parse_duration", "timed"]
