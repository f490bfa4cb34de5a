"""Reading and writing manifest.json, which commits a checkpoint and opens with its own hash.

docs/format.md describes the file. This module imports no torch.
"""

from __future__ import annotations

import json
from pathlib import Path

import msgspec

from steadyrun import paths
from steadyrun._format._contents import Entry, File, Manifest, Shards, View, check
from steadyrun._format._damage import MANIFEST, damaged, digest, interpreting, reading
from steadyrun._format._decoder import Decoder
from steadyrun._format._encoder import Encoder
from steadyrun._format._meta import Meta, as_plain
from steadyrun._format._upgrade import upgrade_manifest
from steadyrun._format._values import Json
from steadyrun.errors import CheckpointError

FORMAT = 2
# The file opens with the hash of all that follows it. Every format version keeps this opening,
# so that a flipped bit in the version reads as damage and not as a newer format.
OPENING = b'{"steadyrun_hash":"'
_BODY_START = len(OPENING) + 32


def is_foreign(folder: Path) -> bool:
    """Whether `folder` has another tool's manifest.json, and not a damaged one of ours."""
    try:
        with open(folder / MANIFEST, "rb") as stream:
            head = stream.read(2 * _BODY_START).rstrip(b"\0")
    except OSError:
        return False
    # Either side of the hash is proof enough, and so is a file that ends before it.
    is_ours = b'"steadyrun_hash"' in head or head[_BODY_START:].startswith(b'","format":')
    return not is_ours and not OPENING.startswith(head)


def read_manifest(folder: Path, *, shards: bool = True) -> Manifest:
    """Without `shards`, the ranks' indexes are left unread: they can be hundreds of megabytes."""
    with reading(folder, MANIFEST):
        data = (folder / MANIFEST).read_bytes()
    manifest = parse_manifest(data, folder)
    return manifest.with_shards() if shards else manifest


def parse_manifest(data: bytes, folder: Path) -> Manifest:
    if data[:_BODY_START] != OPENING + digest(data[_BODY_START:]).encode():
        raise damaged(folder, f"{MANIFEST} does not match its own hash")
    with interpreting(folder):
        document = json.loads(data)
        if document["format"] > FORMAT:
            raise CheckpointError(
                f"Checkpoint {folder} has format {document['format']}, and this steadyrun reads "
                f"formats up to {FORMAT}. Upgrade steadyrun."
            )
        upgrade_manifest(document)
        meta = Decoder(lenient=True).decode(document["meta"])
        manifest = Manifest(
            folder=folder,
            meta=None if meta == {} else msgspec.convert(meta, Meta),
            state=dict(document["state"]),
            tensors=msgspec.convert(document["tensors"], dict[str, Entry]),
            others={
                tuple(map(int, ranks.split(","))): View(
                    dict(view["state"]), msgspec.convert(view["tensors"], dict[str, Entry])
                )
                for ranks, view in document["ranks"].items()
            },
            files=msgspec.convert(document["files"], dict[str, File]),
            shards=(shards := msgspec.convert(document.get("shards", ()), tuple[Shards, ...])),
            is_partial=bool(shards),
        )
        check(manifest)
    return manifest


def write_manifest(manifest: Manifest) -> None:
    """Commit the checkpoint. Its files must be durable already."""
    manifest = manifest.without_shards() if manifest.shards else manifest
    document = {
        "format": FORMAT,
        "meta": Encoder().encode(as_plain(manifest.meta) or {}),
        "files": msgspec.to_builtins(manifest.files),
        "state": manifest.state,
        "tensors": msgspec.to_builtins(manifest.tensors),
        "shards": msgspec.to_builtins(manifest.shards),
        "ranks": {
            ",".join(map(str, ranks)): {"state": state, "tensors": msgspec.to_builtins(tensors)}
            for ranks, (state, tensors) in manifest.others.items()
        },
    }
    paths.atomic_write(manifest.folder / MANIFEST, seal(document))


def seal(document: dict[str, Json]) -> bytes:
    text = json.dumps(document, allow_nan=False, separators=(",", ":"))
    body = f'",{text[1:]}\n'.encode()
    return OPENING + digest(body).encode() + body
