"""Slurm's host lists, and whether a name is this machine's."""

import os
import re
import socket
from contextlib import suppress

_TEXT = r"[^\s,\[\]]"
_RANGE = r"[0-9]+(?:-[0-9]+)?"
_HOSTS = rf"(?:{_TEXT}|\[{_RANGE}(?:,{_RANGE})*\])+"
_LIST = re.compile(rf"[\s,]*({_HOSTS})(?:[\s,]+{_HOSTS})*[\s,]*")


def first_host(nodelist: str | None = None) -> str:
    """The first name in a Slurm host list, as `scontrol show hostnames` would print it.

    The default list is the job's, from SLURM_JOB_NODELIST. Nothing is looked up or run.

    >>> first_host("gpu[01-04,07]"), first_host("a,b[001,003]"), first_host("rack[2-3]n[08-11]")
    ('gpu01', 'a', 'rack2n08')
    """
    if nodelist is None:
        nodelist = os.environ.get("SLURM_JOB_NODELIST") or os.environ.get("SLURM_NODELIST")
        if not nodelist:
            raise ValueError(
                "first_host() found no SLURM_JOB_NODELIST, so this is not a Slurm job. "
                "Pass a host list, such as 'gpu[01-04,07]'."
            )
    if not isinstance(nodelist, str):
        raise TypeError(f"A host list is text, such as 'gpu[01-04,07]', but got {nodelist!r}.")
    match = _LIST.fullmatch(nodelist)
    ranges = re.findall(r"([0-9]+)-([0-9]+)(?=[^\[]*\])", nodelist)
    if not match or any(int(low) > int(high) for low, high in ranges):
        raise ValueError(
            f"{nodelist!r} is not a Slurm host list. Expected names separated by commas, "
            "with numbers and rising ranges in brackets, such as 'login,gpu[01-04,07]'."
        )
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", match[1])


def is_this_host(address: str) -> bool:
    """Only a machine's own addresses can be bound."""
    with suppress(socket.gaierror):
        for family, kind, _, _, place in socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(place)
                return True
    return False
