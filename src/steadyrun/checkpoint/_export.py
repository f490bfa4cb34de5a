"""Write one model's weights as safetensors, for other tools to load."""

import json
import math
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from steadyrun import console, paths
from steadyrun._folder import refuse_address
from steadyrun._format import is_our_checkpoint
from steadyrun.checkpoint import _writer
from steadyrun.checkpoint._foreign._layout import INDEX_SUFFIX
from steadyrun.checkpoint._foreign._outline import Stored, Weights
from steadyrun.checkpoint._peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PeftAdapter
from steadyrun.checkpoint._source import Source, checked_prefix, use_source
from steadyrun.errors import CheckpointError, ChoiceError, SaveError

_SINGLE = "model.safetensors"
_INDEX = _SINGLE + INDEX_SUFFIX
_OUR_NAMES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
# Whoever gives such a name expects a file, and must not get a folder.
_FILE_SUFFIX = re.compile(
    r"\.(bin|ckpt|gguf|gz|h5|json|np[yz]|onnx|pkl|pth?|safetensors?|tar|zip)", re.IGNORECASE
)
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


def export(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    at: str | int = "last",
    name: str | None = None,
    dtype: torch.dtype | str | None = None,
    prefix: str = "",
    shard_bytes: int = 5_000_000_000,
) -> Path:
    """Write the weights that `load_weights` would return to `target`, and return that path.

    A `target` that ends in `.safetensors` is one file. Any other is a folder in Hugging Face's
    layout, in shards of at most `shard_bytes`. Tied weights are written under each of their names.
    A PEFT model's folder holds its adapter, for `PeftModel.from_pretrained`. `dtype`, such as
    `"bfloat16"`, converts the floating-point tensors. An earlier export is replaced only once the
    new one is on disk.

    >>> torch.save({"model": torch.nn.Linear(2, 1).state_dict(), "epoch": 3}, "last.pt")
    >>> from safetensors.torch import load_file
    >>> load_file(export("last.pt", "model.safetensors", dtype="bfloat16"))["bias"].dtype
    torch.bfloat16
    """
    refuse_address(target, "Export to a file here, and upload that.")
    path, floats = Path(target).expanduser(), _checked_dtype(dtype)
    prefix = checked_prefix(prefix)
    is_file = path.suffix == ".safetensors"
    folder = path.parent if is_file else path
    if isinstance(shard_bytes, bool) or not isinstance(shard_bytes, int) or shard_bytes < 1:
        raise ValueError(f"shard_bytes is a positive integer, not {shard_bytes!r}")
    if path.is_dir() if is_file else path.is_file() or _FILE_SUFFIX.fullmatch(path.suffix):
        raise ValueError(f"Cannot export to {path}: give a .safetensors file, or a folder.")
    if is_our_checkpoint(folder):
        raise ValueError(f"Cannot export to {path}: it is inside a checkpoint.")

    def write(found: Source) -> None:
        if path.exists() and path.samefile(found.path):
            raise ValueError(f"Cannot export {found.path} over itself. Give another target.")
        weights, adapter = found.outline(prefix), None if is_file else found.adapter
        if adapter is not None and adapter["prefix"] == prefix:
            files = {ADAPTER_WEIGHTS: _tensors(_of_adapter(weights, adapter, found), found.path)}
        else:
            tensors, adapter = _tensors(weights, found.path), None
            files = {path.name: tensors} if is_file else _shards(tensors, floats, shard_bytes)
        with _stage_in(folder) as stage:
            for file, shard in files.items():
                _save({key: _read(key, s, floats) for key, s in shard.items()}, stage / file)
            if is_file:
                os.replace(stage / path.name, path)
            elif adapter is not None:  # a kill must not leave new weights with an old config
                paths.atomic_write(stage / ADAPTER_CONFIG, adapter["config"])
                (folder / ADAPTER_CONFIG).unlink(missing_ok=True)
                _move_in([ADAPTER_WEIGHTS, ADAPTER_CONFIG], stage, folder)
            else:
                _publish(files, floats, stage, folder)
                _copy_configs(found.path, folder)

    use_source(source, at, name, write)
    return path


@contextmanager
def _stage_in(folder: Path) -> Iterator[Path]:
    """A scratch folder. Its name tells a later export whether its owner was killed."""
    prefix = f".export-{socket.gethostname()}-"
    try:
        paths.ensure_durable_dir(folder)
        for old in folder.iterdir():
            owner = re.fullmatch(rf"{re.escape(prefix)}(\d{{1,9}})\.\w+", old.name)
            if owner and not psutil.pid_exists(int(owner[1])):
                shutil.rmtree(old, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=f"{prefix}{os.getpid()}.", dir=folder) as scratch:
            yield Path(scratch)
        paths.sync_dir(folder)
    except SaveError:
        raise
    except OSError as error:
        raise _writer.save_error(folder, error) from error


def _checked_dtype(dtype: object) -> torch.dtype | None:
    named = dtype
    if isinstance(dtype, str):
        named = vars(torch).get(_SHORT_NAMES.get(dtype, dtype).removeprefix("torch."), dtype)
    if named is None or (isinstance(named, torch.dtype) and named.is_floating_point):
        return named
    raise ValueError(f"dtype is a floating-point type, such as 'bfloat16', or None; not {dtype!r}")


def _of_adapter(weights: Weights, adapter: PeftAdapter, source: Source) -> Weights:
    """The adapter under PEFT's names, and what has changed in the base model."""
    lacking = [f"{key} is not stored" for key in adapter["names"] if key not in weights]
    if problem := adapter["problem"] or next(iter(lacking), None):
        raise ChoiceError(
            f"Cannot export the PEFT adapter in {source.path} as a folder: {problem}. Build the "
            "model, fill it with sr.load_weights, and call its save_pretrained."
        )
    names, changed = adapter["names"], weights if source.is_partial else adapter["changed"]
    base = {key: weights[key] for key in changed if key in weights and key not in names}
    return base | {name: weights[key] for key, name in names.items()}


def _tensors(weights: Weights, origin: Path) -> dict[str, Stored]:
    tensors = {key: value for key, value in weights.items() if isinstance(value, Stored)}
    others = [key for key in weights if key not in tensors]
    if needed := [key for key in others if not key.endswith("_extra_state")]:
        raise CheckpointError(
            f"{origin}: {needed[0]!r} is not a plain tensor, and safetensors holds nothing else."
        )
    if others:
        console.get_logger().warning("Extra state is not exported: %s", ", ".join(others))
    return tensors


def _dtype(tensor: Stored, floats: torch.dtype | None) -> torch.dtype:
    return floats if floats and tensor.dtype.is_floating_point else tensor.dtype


def _size(tensor: Stored, floats: torch.dtype | None) -> int:
    return math.prod(tensor.shape) * _dtype(tensor, floats).itemsize


def _shards(
    tensors: dict[str, Stored], floats: torch.dtype | None, limit: int
) -> dict[str, dict[str, Stored]]:
    shards: list[dict[str, Stored]] = []
    room = 0
    for key, tensor in tensors.items():
        if not shards or _size(tensor, floats) > room:
            shards.append({})
            room = limit
        shards[-1][key] = tensor
        room -= _size(tensor, floats)
    if len(shards) == 1:
        return {_SINGLE: shards[0]}
    return {f"model-{i:05d}-of-{len(shards):05d}.safetensors": s for i, s in enumerate(shards, 1)}


def _read(key: str, stored: Stored, floats: torch.dtype | None) -> torch.Tensor:
    """A tensor as safetensors wants it: dense, contiguous, and sharing memory with no other."""
    tensor, dtype = torch.as_tensor(stored.read()).to_dense(), _dtype(stored, floats)
    if tensor.is_quantized:
        raise CheckpointError(f"{key} is quantized, which safetensors cannot hold.")
    converted = tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
    if dtype != tensor.dtype and torch.finfo(dtype).max < torch.finfo(tensor.dtype).max:
        wide = tensor if tensor.itemsize > 1 else tensor.float()
        if (wide.isfinite() & ~converted.to(wide.dtype).isfinite()).any():
            raise ChoiceError(
                f"{key} has values too large for {dtype}. Export with dtype='bfloat16', or none."
            )
    return converted


def _save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode  # what the umask gives; safetensors makes its files private
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except (SafetensorError, KeyError) as error:  # a full disk; a dtype that it does not know
        raise SaveError(f"Cannot write {path.name} in {path.parent.parent}: {error}") from error
    path.chmod(mode)
    paths.sync_file(path)


def _publish(
    files: dict[str, dict[str, Stored]], floats: torch.dtype | None, stage: Path, folder: Path
) -> None:
    """Move the files in. A kill may leave shards without an index, but never a mix that loads."""
    if _SINGLE in files:
        os.replace(stage / _SINGLE, folder / _SINGLE)  # loaders prefer it to an index
        kept = {_SINGLE}
    else:
        total = sum(_size(tensor, floats) for shard in files.values() for tensor in shard.values())
        homes = {key: file for file, shard in files.items() for key in shard}
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        paths.atomic_write(stage / _INDEX, json.dumps(index, indent=2) + "\n")
        (folder / _INDEX).unlink(missing_ok=True)
        _move_in([*files, _INDEX], stage, folder)
        kept = {*files, _INDEX}
    paths.sync_dir(folder)
    for old in sorted(folder.iterdir(), reverse=True):  # the index before its shards
        if _OUR_NAMES.fullmatch(old.name) and old.name not in kept:
            old.unlink()


def _move_in(names: list[str], stage: Path, folder: Path) -> None:
    for name in names:
        paths.sync_dir(folder)
        os.replace(stage / name, folder / name)


def _copy_configs(source: Path, folder: Path) -> None:
    for name in ("config.json", "generation_config.json"):
        if (source / name).is_file():
            paths.atomic_write(folder / name, (source / name).read_bytes())
