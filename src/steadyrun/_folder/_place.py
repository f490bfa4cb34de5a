"""An address where a path is needed, which would otherwise become a folder called `s3:`."""

from __future__ import annotations

import os
import re

from steadyrun._secrets import hide

_SCHEME = re.compile(r"(s3|gc?s|az|abfs):/+")  # in a Path it has lost a slash


def refuse_address(place: str | os.PathLike[str], repair: str) -> None:
    """`{}` in `repair` stands for the address."""
    text = os.fspath(place)
    if (scheme := _SCHEME.match(text)) and not os.path.exists(text):
        address = hide(f"{scheme[1]}://{text[scheme.end() :]}")
        raise ValueError(
            f"{address} is an address, and this takes a path on this machine. "
            + repair.format(address)
        )
