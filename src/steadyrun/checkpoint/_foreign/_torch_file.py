"""Files from `torch.save`: a zip since PyTorch 1.6, and a row of pickles before."""

import io
import pickle
import struct
import sys
import zipfile
import zlib
from dataclasses import dataclass, field
from typing import IO, Any

import torch

from steadyrun._tensors import dtype_named
from steadyrun.checkpoint._foreign._files import Span, damaged, parsing
from steadyrun.checkpoint._foreign._outline import TENSOR, Outline, Stored, outline_of
from steadyrun.checkpoint._foreign._pickle import Builders, Record, unpickle
from steadyrun.errors import CheckpointError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


def dtype_of(record: Record) -> torch.dtype:
    return dtype_named(record.name.removeprefix("torch."))


def read_zip(file: Span) -> Outline:
    """The outline of a file in the zip format."""
    with (
        file.open() as stream,
        parsing(file.path, "it as a zip"),
        zipfile.ZipFile(stream) as zipped,
    ):
        members = {info.filename.partition("/")[2]: info for info in zipped.infolist()}
        if "constants.pkl" in members:
            raise CheckpointError(
                f"{file.path} is a TorchScript program. If you trust it, "
                "take its weights with torch.jit.load(path).state_dict()."
            )
        if "data.pkl" not in members:
            raise CheckpointError(
                f"{file.path} is a zip archive, but not one from torch.save. "
                "If it holds a checkpoint, unpack it first."
            )
        if any(info.compress_type != zipfile.ZIP_STORED for info in members.values()):
            return _load_with_torch(file)

        def locate(name: str) -> _Bytes:
            info = members[name]
            stream.seek(info.header_offset)
            name_size, extra_size = struct.unpack("<26xHH", stream.read(30))
            start = info.header_offset + 30 + name_size + extra_size
            return _Bytes(file.part(start, info.file_size), info.CRC)

        def contents(name: str) -> bytes:
            return locate(name).read().numpy().tobytes()

        if "byteorder" in members and contents("byteorder").decode() != sys.byteorder:
            return _load_with_torch(file)
        tensors = _Tensors()
        outline = tensors.unpickle(io.BytesIO(contents("data.pkl")))
        tensors.places = {key: locate(f"data/{key}") for key in tensors.dtypes}
    return tensors.finish(outline, file)


def read_legacy(file: Span) -> Outline:
    """The outline of a file in the format from before PyTorch 1.6."""
    with file.open() as stream, parsing(file.path, "its pickle"):
        if unpickle(stream, {}) != _LEGACY_MAGIC:
            raise CheckpointError(
                f"{file.path} is a plain pickle, not a file from torch.save. If you trust it, "
                "read it with pickle.load and write it again with torch.save."
            )
        for _ in ("the format's version", "the writer's platform"):
            unpickle(stream, {})
        tensors = _Tensors()
        outline = tensors.unpickle(stream)
        for key in unpickle(stream, {}):
            (count,) = struct.unpack("<q", stream.read(8))
            span = file.part(stream.tell(), count * tensors.dtypes[key].itemsize)
            tensors.places[key] = _Bytes(span)
            stream.seek(span.size, io.SEEK_CUR)
        if tensors.places.keys() != tensors.dtypes.keys():
            raise ValueError("some tensors have no data")
    return tensors.finish(outline, file)


def _load_with_torch(file: Span, otherwise: Outline = None) -> Outline:
    """For what is rare. It reads the whole file, and accepts only what torch knows to be safe."""
    with file.open() as stream, parsing(file.path, "its tensors"):
        try:
            return outline_of(torch.load(stream, map_location="cpu", weights_only=True))
        except pickle.UnpicklingError as error:
            if otherwise is not None:
                return otherwise
            raise CheckpointError(
                f"{file.path} is compressed or big-endian, so only torch's weights-only loader "
                f"can read it, and that refuses.\n{error}"
            ) from error


@dataclass(frozen=True)
class _Bytes:
    """A storage, or another member of the zip."""

    span: Span
    crc: int = 0  # none in the old format, or after `set_crc32_options(False)`

    def read(self, start: int = 0, size: int | None = None) -> torch.Tensor:
        part = self.span if size is None else self.span.part(start, size)
        data = part.read()
        if self.crc and part == self.span and zlib.crc32(data.numpy().data) != self.crc:
            raise damaged(part.path, f"is damaged: the checksum fails at byte {part.start:,}")
        return data


@dataclass
class _Tensors:
    """Stand-ins for the functions with which torch rebuilds tensors. A storage is its key."""

    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    places: dict[str, _Bytes] = field(default_factory=dict)  # known once the pickle has been read
    views: dict[tuple[Any, ...], Stored] = field(default_factory=dict)
    unusual: bool = False

    def unpickle(self, stream: IO[bytes]) -> Outline:
        builders: Builders = {
            "torch._utils._rebuild_tensor": self._view,
            "torch._utils._rebuild_tensor_v2": self._view,
            "torch._utils._rebuild_tensor_v3": lambda key, offset, shape, stride, *rest: self._view(
                key, offset, shape, stride, *rest[:2], *rest[3:], dtype=dtype_of(rest[2])
            ),
            "torch._utils._rebuild_parameter": lambda data, *_: data,
            "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
            "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, *_: data,
            "torch._utils._rebuild_qtensor": self._leave_to_torch,
            "torch._utils._rebuild_sparse_tensor": self._leave_to_torch,
            "torch._tensor._rebuild_from_type_v2": lambda function, kind, args, _: (
                builders[function.name](*args)
                if function.name in builders
                else Record(f"{kind.name} {TENSOR}")
            ),
        }
        return unpickle(stream, builders, self._persistent)

    def finish(self, outline: Outline, file: Span) -> Outline:
        return _load_with_torch(file, otherwise=outline) if self.unusual else outline

    def _leave_to_torch(self, *_: object) -> Record:
        self.unusual = True
        return Record(f"sparse, quantized or conjugate {TENSOR}")

    def _persistent(self, identity: tuple[Any, ...]) -> object:
        if identity[0] == "module":  # the old format stores a module's class with its source
            return identity[1]
        _, kind, key, _, _, *view = identity
        name = kind.name.rpartition(".")[2].replace("Untyped", "Byte")
        self.dtypes[key] = torch.serialization.StorageType(name).dtype
        return self._leave_to_torch() if any(view) else key

    def _view(
        self,
        key: str | Record,
        offset: int,
        shape: tuple[int, ...],
        stride: tuple[int, ...],
        *rest: object,
        dtype: torch.dtype | None = None,
    ) -> Stored | Record:
        pending = any(rest[2:])  # a conjugation or negation that is still to be done
        if pending or isinstance(key, Record):
            return self._leave_to_torch()
        kind = dtype or self.dtypes[key]
        meta = torch.empty_strided(shape, stride, dtype=kind, device="meta")
        size = meta.untyped_storage().nbytes()

        def read() -> torch.Tensor:
            if not size:
                return torch.empty(shape, dtype=kind, device="cpu")
            with parsing(self.places[key].span.path, "a tensor"):
                data = self.places[key].read(offset * kind.itemsize, size)
            tensor = data.view(kind).as_strided(shape, stride)
            # A slice of a larger tensor must not keep the rest of it in memory.
            return tensor.clone() if size > tensor.nbytes else tensor

        identity = (key, offset, shape, stride, kind)
        return self.views.setdefault(identity, Stored(shape, kind, read))
