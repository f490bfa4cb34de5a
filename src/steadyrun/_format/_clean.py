"""Writing back the one step of the upgrade that reading cannot do for the file itself."""

from __future__ import annotations

import json
from pathlib import Path

from steadyrun._format._damage import reading
from steadyrun._format._manifest import FORMAT, parse_manifest, seal
from steadyrun._format._upgrade._secrets import hide_config


def cleaned_manifest(path: Path) -> bytes | None:
    """The manifest without its config's secrets, if it has any. All else stays as it is."""
    with reading(path.parent, path.name), open(path, "rb") as stream:
        data = stream.read(100)
        if b'","format":%d,' % FORMAT in data:
            return None
        data += stream.read()
    if parse_manifest(data, path.parent).meta is None:  # a new hash must not vouch for damage
        return None
    document = json.loads(data)
    del document["steadyrun_hash"]
    before = seal(document)
    hide_config(document)
    return None if (after := seal(document)) == before else after
