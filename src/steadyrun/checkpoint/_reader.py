"""From a manifest back to values and tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from steadyrun._format import (
    Decoder,
    Entry,
    Json,
    Manifest,
    Place,
    Shared,
    check_size,
    file_spans,
    interpreting,
    reading,
    verify_pieces,
)
from steadyrun._tensors import Transfer, dtype_named, fill, local_part, transfers

# Given a place and a meta tensor like the one stored there, a tensor to read into, or None.
Into = Callable[[Place, torch.Tensor], "torch.Tensor | None"]


class Reader:
    """Reads parts of a checkpoint, as `rank` saw it."""

    def __init__(
        self, manifest: Manifest, rank: int = 0, *, verified: bool = False, lenient: bool = False
    ) -> None:
        """Unless `lenient`, an instance whose class is not loaded is a ChangeError."""
        self.manifest, self.verified, self.lenient = manifest, verified, lenient
        self._rank = rank
        self._state, tensors = manifest.view(rank)
        self.tensors = dict(tensors) if manifest.is_partial else tensors
        self.is_partial = manifest.is_partial
        self._opened: dict[int, dict[Hashable, Json]] = {}
        self.names = list(self._children(self._state))

    def read(
        self,
        *place: Hashable,
        into: Into | None = None,
        device: torch.device | None = None,
        shared: Shared | None = None,
    ) -> Any:
        """The value at `place`, in memory of its own unless `into` or `shared` supplies some.

        Tensors that were on an accelerator go to `device`; without one, all are on the CPU.
        """
        node = self._node(place)
        builder = Builder(self, shared, into, device)
        with interpreting(self.manifest.folder):
            value = builder.decode(node, place)
        builder.fill()
        return value

    def outline(self, *place: Hashable) -> Any:
        """The value at `place` with meta tensors for its tensors and arrays. It reads no file."""
        node = self._node(place)
        with interpreting(self.manifest.folder):
            return _Outliner(self).decode(node, place)

    def read_all_indexes(self) -> None:
        """A rank starts with only its own, which is enough unless the sharding has changed."""
        self.tensors |= self.manifest.whole.view(self._rank).tensors
        self.is_partial = False

    def entries(self, *place: Hashable) -> dict[Any, Entry]:
        """Where the tensors of the dict at `place` are stored."""
        nodes = self._children(self._node(place)).items()
        with interpreting(self.manifest.folder):
            tensors = ((k, n) for k, n in nodes if type(n) is dict and n.get("$") == "tensor")
            return {key: self.tensors[node["key"]] for key, node in tensors}

    def bind(self, shared: Shared, name: str, live: Mapping[Place, object]) -> bool:
        """Say which objects are restored in place, by their places within `name`.

        Other places that held one of them get the live object. If there are any, the result is
        true, and `name` must be restored before those copy from it.
        """
        ways = {place[:length] for place in live for length in range(len(place) + 1)}
        before = len(shared.homes)
        todo: list[tuple[Place, Json]] = [((), self._node((name,)))]
        while todo:
            place, node = todo.pop()
            if place in live and type(node) is dict and node.get("$") == "shared":
                shared.values.setdefault(node["id"], live[place])
                shared.homes.add((name, *place))
            inner = (((*place, key), child) for key, child in self._children(node).items())
            todo += (pair for pair in inner if pair[0] in ways)
        return len(shared.homes) > before

    def _node(self, place: Place) -> Json:
        node = self._state
        for key in place:
            node = self._children(node)[key]
        return node

    def _children(self, node: Json) -> dict[Hashable, Json]:
        if id(node) not in self._opened:  # a model may be read one tensor at a time
            with interpreting(self.manifest.folder):
                self._opened[id(node)] = _Outliner(self).children(node)
        return self._opened[id(node)]


@contextmanager
def _as_value_error() -> Iterator[None]:
    """For torch's objections to a manifest. Never around an allocation: that is not damage."""
    try:
        yield
    except RuntimeError as error:
        raise ValueError(str(error).partition("\n")[0]) from error


class _Outliner(Decoder):
    def __init__(self, reader: Reader, shared: Shared | None = None) -> None:
        super().__init__(lenient=reader.lenient, shared=shared)
        self._tensors = reader.tensors
        self._tied: dict[str, torch.Tensor] = {}

    def decode_other(self, node: Json, place: Place) -> Any:
        match node["$"]:
            case "tensor":
                if node["key"] not in self._tied:
                    self._tied[node["key"]] = self.tensor(node, place)
                return self._tied[node["key"]]
            case "uninitialized":
                return torch.nn.UninitializedParameter()
            case "sparse":
                return self.sparse(node, place)
            case "ndarray":
                return self.array(node, place)
            case "numpy.scalar":
                return self.array(node, place)[()]
            case "numpy.dtype":
                return self.array_dtype(node["value"])
            case "torch.dtype":
                return dtype_named(node["value"])
            case "torch.device":
                with _as_value_error():
                    return torch.device(node["value"])
            case "torch.Size":
                return torch.Size(node["value"])
        return super().decode_other(node, place)

    def tensor(self, node: Json, place: Place) -> torch.Tensor:
        entry = self._tensors[node["key"]]
        dtype, shape = dtype_named(entry.dtype), entry.shape
        if any(piece.size != math.prod(piece.shape) * dtype.itemsize for piece in entry.pieces):
            raise ValueError(f"{node['key']} has the wrong size for its shape")
        order = node.get("order", range(len(shape)))
        if sorted(order) != list(range(len(shape))):
            raise ValueError(f"{node['key']} has an impossible memory order")
        with _as_value_error():
            like = torch.empty_permuted(shape, list(order), dtype=dtype, device="meta")
        if node.get("requires_grad") and not (dtype.is_floating_point or dtype.is_complex):
            raise ValueError(f"{node['key']} cannot have a gradient")
        return like

    def sparse(self, node: Json, place: Place) -> torch.Tensor:
        dtype = self.decode(node["values"]).dtype
        with _as_value_error():
            return torch.empty(node["shape"], dtype=dtype, device="meta")

    def array(self, node: Json, place: Place) -> Any:
        if "key" in node:
            return self.tensor(node, place)
        return self.array_from(bytearray.fromhex(node["bytes"]), node)

    def array_from(self, data: Any, node: Json) -> Any:
        array = np.ndarray(node["shape"], self.array_dtype(node["dtype"]), data)
        return np.asfortranarray(array) if node.get("fortran") else array

    def array_dtype(self, description: Json) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(self.decode(description))
        if dtype.hasobject:
            raise ValueError("arrays of objects are not read")
        return dtype


class Builder(_Outliner):
    """Allocates tensors as it decodes, and fills them all at once afterwards."""

    def __init__(
        self,
        reader: Reader,
        shared: Shared | None = None,
        into: Into | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__(reader, shared)
        self._reader, self._manifest, self._verified = reader, reader.manifest, reader.verified
        self._into, self._device = into, device
        self._todo: list[Transfer] = []

    def fill(self) -> None:
        if self._manifest.supply is not None:
            self._manifest.supply(file_spans(self._manifest, (one.piece for one in self._todo)))
        if not self._verified:
            verify_pieces(self._manifest, (transfer.piece for transfer in self._todo))
        fill(self._manifest.folder, self._todo)
        self._todo = []

    def tensor(self, node: Json, place: Place) -> torch.Tensor:
        like = super().tensor(node, place)
        supplied = self._into(place, like) if self._into and node["$"] == "tensor" else None
        if self._reader.is_partial and not self._has_pieces(node["key"], supplied):
            self._reader.read_all_indexes()
            super().tensor(node, place)  # to check the new pieces
        if supplied is not None:
            self._todo += transfers(self._tensors[node["key"]], supplied)
            if node.get("tied"):
                self._shared.tensors.setdefault(node["key"], supplied)
            return supplied
        known = self._shared.tensors.get(node["key"])
        tensor = self.allocate(node, like) if known is None else known.detach()
        if node.get("tied"):
            self._shared.tensors.setdefault(node["key"], tensor)
        if node.get("parameter"):
            return torch.nn.Parameter(tensor, node.get("requires_grad", False))
        return tensor.requires_grad_(node.get("requires_grad", False))

    def _has_pieces(self, key: str, destination: torch.Tensor | None) -> bool:
        if not self._tensors[key].indexed or destination is None:
            return not self._tensors[key].indexed
        found = sum(one.destination.numel() for one in transfers(self._tensors[key], destination))
        return found == local_part(destination).numel()

    def allocate(self, node: Json, like: torch.Tensor) -> torch.Tensor:
        entry = self._tensors[node["key"]]
        pieces = () if self._manifest.supply else entry.pieces
        for name in {piece.file for piece in pieces}:  # before trusting the stated size
            with reading(self._manifest.folder, name):
                check_size(self._manifest.folder / name, self._manifest.files[name].size)
        device = self._device if self._device is not None and "device" in node else "cpu"
        tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
        self._todo += transfers(entry, tensor)
        return tensor

    def sparse(self, node: Json, place: Place) -> torch.Tensor:
        indices, values = (self.decode(node[k], (*place, k)) for k in ("indices", "values"))
        self.fill()
        if not (torch.is_tensor(indices) and torch.is_tensor(values)):
            raise ValueError("a sparse tensor is not made of tensors")
        with _as_value_error():
            return torch.sparse_coo_tensor(
                indices,
                values,
                node["shape"],
                is_coalesced=node["coalesced"],
                check_invariants=True,
            )

    def array(self, node: Json, place: Place) -> Any:
        if "key" not in node:
            return super().array(node, place)
        data = self.tensor(node, place)
        self.fill()
        return self.array_from(data.numpy(), node)
