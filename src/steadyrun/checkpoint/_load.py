"""Load a whole checkpoint, by mapping its files."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from steadyrun._format import (
    Json,
    Manifest,
    check_hash,
    check_size,
    digest,
    file_spans,
    interpreting,
    is_run,
    read_manifest,
    reading,
)
from steadyrun._tensors import raw_bytes
from steadyrun._threads import in_threads
from steadyrun.checkpoint._reader import Builder, Reader


def load(dir: str | os.PathLike[str]) -> Any:
    """Verify a checkpoint and return its state, with tensors on the CPU.

    If a run saved again after its loop, that is the state returned.
    Named tuples, dataclasses and enums whose classes are not loaded come back as plain data.
    Tensors may be mapped from the files, copy-on-write: changing them changes nothing on disk.

    >>> import torch, steadyrun as sr
    >>> sr.checkpoint.save("ckpt", {"step": 7, "mask": torch.tensor([True, False])})
    >>> sr.checkpoint.load("ckpt")
    {'step': 7, 'mask': tensor([ True, False])}
    """
    folder = Path(dir).expanduser()
    if not folder.is_dir():
        raise FileNotFoundError(
            f"{folder} is not a checkpoint's folder. For another tool's file, use sr.load_weights."
        )
    if is_run(folder):
        raise FileNotFoundError(
            f"{folder} is a run, not one checkpoint. Pass sr.checkpoint.find({str(folder)!r})."
        )
    manifest = read_manifest(folder).as_final()
    builder = _Mapper(manifest)
    with interpreting(folder):
        return builder.decode(manifest.state)


class _Mapper(Builder):
    """Maps the files and hashes them in place, which is twice as fast as reading them."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(Reader(manifest, verified=True, lenient=True))
        self._spans = file_spans(manifest, manifest.pieces())
        names = list(self._spans)
        self._maps = dict(zip(names, in_threads(self._map, names), strict=True))

    def _map(self, name: str) -> torch.UntypedStorage:
        path, size = self._manifest.folder / name, self._manifest.files[name].size
        with reading(path.parent, name), open(path, "rb"):  # torch's own error has no errno
            check_size(path, size)
        mapped = torch.from_file(str(path), False, size, dtype=torch.uint8, device="cpu")
        data = raw_bytes(mapped)
        for span in self._spans[name]:
            check_hash(path, span, digest(data[span.start : span.start + span.size]))
        return mapped.untyped_storage()

    def allocate(self, node: Json, like: torch.Tensor) -> torch.Tensor:
        pieces = self._tensors[node["key"]].pieces
        if len(pieces) != 1 or "order" in node or not like.numel():
            tensor = super().allocate(node, like)
            self.fill()
            return tensor
        storage = self._maps[pieces[0].file][pieces[0].start : pieces[0].start + pieces[0].size]
        return torch.empty(0, dtype=like.dtype, device="cpu").set_(
            storage, 0, like.shape, like.stride()
        )
