"""Which store a user's text means."""

from __future__ import annotations

import os
import re

from steadyrun._secrets import hide
from steadyrun._store._bucket import PACKAGES, BucketStore
from steadyrun._store._folder import FolderStore
from steadyrun._store._s3 import S3Store
from steadyrun._store._ssh import SshStore
from steadyrun._store._store import Store

_URL = re.compile(r"[A-Za-z][\w+.-]+://")
# As for scp and rsync, a colon before the first slash ends a host's name.
_HOST_AND_PATH = re.compile(r"([^/:]*\[[^/\]]*\]|[^/:]+):(.*)", re.DOTALL)


def is_remote(source: object) -> bool:
    """Whether `source` is an address on another machine, where a path here would do as well."""
    if not isinstance(source, str) or os.path.exists(source):
        return False
    if _URL.match(source):
        return source.partition(":")[0] in PACKAGES
    try:
        return isinstance(open_store(source), SshStore)
    except ValueError:
        return False


def open_store(address: str) -> Store:
    if not address:
        raise ValueError("An empty name is no place. Give a folder, HOST:PATH or s3://BUCKET/PATH.")
    if address.startswith("s3://"):
        return S3Store(address)
    if _URL.match(address):
        if address.partition(":")[0] in PACKAGES:
            return BucketStore(address)
        raise ValueError(
            f"{hide(address)!r} is not understood. Give a folder, HOST:PATH, s3://..., gs://... or "
            "az://..."
        )
    remote = _HOST_AND_PATH.fullmatch(address)
    if remote is None or os.path.splitdrive(address)[0]:
        return FolderStore(address)
    if os.path.exists(address):
        raise ValueError(
            f"{address!r} could be a folder here or a path on the host {remote[1]!r}. For the "
            f"folder, write {'./' + address!r}."
        )
    return SshStore(remote[1], remote[2])
