"""Durations to and from text."""

import math
import numbers
import re
from datetime import timedelta

from steadyrun._numbers import real_number, whole_number

_NUMBER = r"[0-9]+(?:\.[0-9]+)?"
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_FORMS = [
    re.compile(form)
    for form in (
        rf"(?P<s>{_NUMBER})",
        rf"(?P<m>[0-9]+):(?P<s>{_NUMBER})",
        rf"(?P<h>[0-9]+):(?P<m>[0-9]+):(?P<s>{_NUMBER})",
        rf"(?P<d>[0-9]+)-(?P<h>[0-9]+)(?::(?P<m>[0-9]+)(?::(?P<s>{_NUMBER}))?)?",
        "(?=.)" + "".join(rf"(?:(?P<{unit}>{_NUMBER}) ?{unit} ?)?" for unit in _UNITS),
    )
]


def parse_duration(value: str | float | timedelta) -> float:
    """The seconds in a duration.

    It may be a number of seconds, a `timedelta`, units (`"90s"`, `"10m"`, `"1h30m"`, `"2d"`), or
    one of Slurm's forms: `MM:SS`, `HH:MM:SS`, `D-HH`, `D-HH:MM` and `D-HH:MM:SS`. As in Slurm,
    any field may be 60 or more. A bare number is seconds even as text, although Slurm would read
    it as minutes.

    >>> [parse_duration(value) for value in ("01:02:03", "1-00:00:00", "30:00", "1h30m", 90)]
    [3723.0, 86400.0, 1800.0, 5400.0, 90.0]
    """
    seconds = math.nan
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str):
        for form in _FORMS:
            if match := form.fullmatch(value.strip()):
                parts = match.groupdict(default="0")
                seconds = sum(float(count) * _UNITS[unit] for unit, count in parts.items())
                break
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        seconds = float(value)
    if not 0 <= seconds < math.inf:
        raise ValueError(
            f"{value!r} is not a duration. Give a number of seconds that is not negative, a "
            "timedelta, units such as '90s', '10m', '1h30m' or '2d', or 'MM:SS', 'HH:MM:SS' or "
            "'D-HH:MM:SS'."
        )
    return seconds


def format_duration(seconds: float, sep: str = ":", *, days: bool = False) -> str:
    """Seconds as `HH:MM:SS`, to the nearest second; with `days`, as a `timedelta` prints.

    >>> format_duration(90061), format_duration(-59.6), format_duration(90061, days=True)
    ('25:01:01', '-00:01:00', '1 day, 1:01:01')
    """
    exact = real_number("seconds", seconds)
    whole = math.floor(abs(exact) + 0.5)
    sign = "-" if exact < 0 and whole else ""
    hours, rest = divmod(whole, 3600)
    tail = f"{sep}{rest // 60:02}{sep}{rest % 60:02}"
    if not days:
        return f"{sign}{hours:02}{tail}"
    count, hours = divmod(hours, 24)
    head = f"{count} day{'s' if count > 1 else ''}, " if count else ""
    return f"{sign}{head}{hours}{tail}"


def eta(cur_iter: int, total_iter: int, time_per_iter: float) -> str:
    """The time left once iteration `cur_iter`, counted from 0, is done. Never negative.

    >>> eta(49, 100, 2.5)
    '0:02:05'
    """
    left = whole_number("total_iter", total_iter) - whole_number("cur_iter", cur_iter, -1) - 1
    pace = real_number("time_per_iter", time_per_iter)
    return format_duration(max(left, 0) * max(pace, 0), days=True)
