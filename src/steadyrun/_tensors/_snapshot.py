"""The first stage of a save: split a state into a JSON tree and this rank's tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from steadyrun import _torch_private
from steadyrun._format import Encoder, Json, Place, unstorable
from steadyrun._tensors import _memory

_SMALL_BYTES = 64 * 1024
_INLINE_BYTES = 256  # a replay buffer's many small arrays go into the tree itself


@dataclass(slots=True)
class Leaf:
    key: str
    places: list[Place]  # where the state holds it, from its top-level name on; several if tied
    tensor: torch.Tensor  # this rank's part, or one block of it
    shape: list[int]  # of the whole
    offset: list[int]
    own: bool  # it is expected to differ between ranks
    frozen: bool
    learns: bool = False  # the state holds it with requires_grad
    suffix: str = ""  # tells the further blocks of one tensor apart
    holders: frozenset[int] = frozenset()  # if it is split, the ranks that hold this copy of it

    @property
    def name(self) -> str:
        """In its file."""
        return self.key + self.suffix

    @property
    def is_replica(self) -> bool:
        """Whether ranks are expected to agree on it. Small ones, such as counters, often do not."""
        return not self.own and self.tensor.nbytes > _SMALL_BYTES


@dataclass
class Snapshot:
    """All that this rank holds. Which ranks hold the same is found out later, by hashing."""

    tree: Json
    leaves: list[Leaf]
    sharded: bool
    staged: bool = False  # the leaves no longer share memory with the state
    is_beside_training: bool = False  # it is written while steps go on, and nobody waits


def take_snapshot(
    state: Mapping[Any, object], *, own: Collection[Place] = (), frozen: Collection[Place] = ()
) -> Snapshot:
    """Describe `state`. The leaves still share memory with it.

    `own` and `frozen` hold the first one or two keys of places that may differ between ranks,
    and of those that are not expected to change.
    """
    encoder = _TensorEncoder(own, frozen)
    tree = encoder.encode_state(state)
    return Snapshot(tree, list(encoder.leaves.values()), encoder.sharded)


class _TensorEncoder(Encoder):
    mutable = Encoder.mutable | {np.ndarray}

    def __init__(self, own: Collection[Place], frozen: Collection[Place]) -> None:
        self.leaves: dict[str, Leaf] = {}
        self.sharded = False
        self._own, self._frozen = own, frozen
        self._keys = {"__metadata__"}  # safetensors reserves it
        self._meshes: dict[object, frozenset[int]] = {}
        self._tied: dict[object, tuple[Leaf, Json]] = {}

    def encode_other(self, value: object, place: Place) -> Json:
        if isinstance(value, torch.Tensor):
            return self._tensor(value, place)
        if type(value) is np.ndarray or isinstance(value, np.generic):
            return self._array(value, place)
        if isinstance(value, np.dtype):
            return {"$": "numpy.dtype", "value": self._array_dtype(value, place)}
        if isinstance(value, torch.dtype):
            return {"$": "torch.dtype", "value": _memory.dtype_name(value)}
        if isinstance(value, torch.device):
            return {"$": "torch.device", "value": str(value)}
        if isinstance(value, torch.Size):
            return {"$": "torch.Size", "value": list(value)}
        return super().encode_other(value, place)

    def _tensor(self, tensor: torch.Tensor, place: Place) -> Json:
        if _memory.is_lazy(tensor):
            return {"$": "uninitialized"}  # a lazy module's, before its first forward pass
        if tensor.is_meta:
            raise unstorable(place, "a meta tensor", "Give it memory first, with to_empty().")
        if tensor.layout == torch.sparse_coo:
            return self._sparse(tensor, place)
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) or _memory.is_sharded(tensor)
        if not plain or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            what = "quantized" if tensor.is_quantized else str(tensor.layout)
            raise unstorable(place, f"a {type(tensor).__name__} ({what})")
        node = self._leaf({"$": "tensor"}, tensor, place)
        if not tensor.is_contiguous() and tensor.permute(order := _order(tensor)).is_contiguous():
            node["order"] = order
        if not tensor.is_cpu:
            node["device"] = tensor.device.type
        if tensor.requires_grad and tensor.is_leaf:
            node["requires_grad"] = True
        if isinstance(tensor, torch.nn.Parameter):
            node["parameter"] = True
        return node

    def _sparse(self, tensor: torch.Tensor, place: Place) -> Json:
        indices, values = _torch_private.sparse_parts(tensor.detach())
        return {
            "$": "sparse",
            "shape": list(tensor.shape),
            "coalesced": tensor.is_coalesced(),
            "indices": self._tensor(indices, (*place, "indices")),
            "values": self._tensor(values, (*place, "values")),
        }

    def _array(self, value: object, place: Place) -> Json:
        array = np.asarray(value)
        node: Json = {
            "$": "ndarray" if isinstance(value, np.ndarray) else "numpy.scalar",
            "dtype": self._array_dtype(array.dtype, place),
            "shape": list(array.shape),
        }
        if array.ndim > 1 and np.isfortran(array):
            node["fortran"] = True
        if array.nbytes <= _INLINE_BYTES:
            return node | {"bytes": array.tobytes().hex()}
        # torch takes only writable arrays, though nothing here writes to them.
        data = np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)
        return self._leaf(node, torch.from_numpy(data), place)

    def _array_dtype(self, dtype: np.dtype[Any], place: Place) -> Json:
        description = np.lib.format.dtype_to_descr(dtype) if not dtype.hasobject else None
        if description is None or np.lib.format.descr_to_dtype(description) != dtype:
            raise unstorable(place, f"an array of {dtype}", "Keep it as a list, with tolist().")
        return self.encode(description)

    def _leaf(self, node: Json, tensor: torch.Tensor, place: Place) -> Json:
        """Returns `node`, with the key under which `tensor` is stored."""
        sharded = _memory.is_sharded(tensor)
        blocks = _memory.blocks(tensor, place)
        local = blocks[0].tensor
        # An empty shard has no address, so ranks could not agree on which shards are tied.
        identity = None if sharded or not local.numel() else _identity(local)
        if identity in self._tied:
            leaf, first = self._tied[identity]
            leaf.places.append(place)
            if place[0] != leaf.places[0][0]:  # names are read one by one, so the reader must know
                first["tied"] = node["tied"] = True
            return node | {"key": leaf.key}
        key = "/".join(map(str, place)).encode(errors="replace").decode()
        while key in self._keys:
            key += "'"
        self._keys.add(key)
        node["key"] = key
        self.sharded |= sharded
        if sharded and tensor.device_mesh.get_coordinate() is None:  # type: ignore[attr-defined]
            return node  # this rank holds no part of it
        own, frozen = place[:1] in self._own or place[:2] in self._own, place[:2] in self._frozen
        learns = tensor.requires_grad and tensor.is_leaf
        holders = self._holders(tensor) if sharded else frozenset()
        for index, (block, offset) in enumerate(blocks):
            leaf = Leaf(key, [place], block, list(tensor.shape), offset, own, frozen, learns)
            leaf.holders = holders
            while index and leaf.name in self._keys:
                leaf.suffix += f"#{index}"
            self._keys.add(leaf.name)
            self.leaves[leaf.name] = leaf
        if identity is not None:
            self._tied[identity] = self.leaves[key], node
        return node

    def _holders(self, sharded: Any) -> frozenset[int]:
        mesh = sharded.device_mesh
        copies = tuple(one.is_replicate() for one in sharded.placements)
        if (id(mesh), copies) not in self._meshes:
            each = zip(mesh.get_coordinate(), copies, strict=True)
            ranks = mesh.mesh[tuple(index if is_copy else slice(None) for index, is_copy in each)]
            holders = ranks.flatten().tolist() if ranks.numel() > 1 else ()
            self._meshes[id(mesh), copies] = frozenset(holders)
        return self._meshes[id(mesh), copies]


def _identity(t: torch.Tensor) -> object:
    return t.device, t.data_ptr(), t.dtype, t.shape, t.stride(), t.is_conj(), t.is_neg()


def _order(tensor: torch.Tensor) -> list[int]:
    """The dimensions from outermost to innermost in memory."""
    strides = tensor.stride()
    return sorted(range(tensor.ndim), key=lambda dim: -strides[dim])
