"""Tell a checkpoint's format from its contents, whatever it is called."""

import codecs
import json
from pathlib import Path

from steadyrun.checkpoint._foreign._dcp import read_dcp
from steadyrun.checkpoint._foreign._files import Span, damaged, parsing, shard_path
from steadyrun.checkpoint._foreign._layout import DCP_METADATA, is_ema, models_in
from steadyrun.checkpoint._foreign._outline import Outline, Weights, children
from steadyrun.checkpoint._foreign._safetensors import dropped_ties, read_safetensors
from steadyrun.checkpoint._foreign._torch_file import read_legacy, read_zip
from steadyrun.errors import CheckpointError, ChoiceError, DamagedCheckpointError

_ARCHIVES = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf")


def model_file(path: Path, name: str | None) -> tuple[Path, str | None]:
    """The file that `name` picks in a folder of models, and `name` unless that has used it up."""
    if not path.is_dir() or (path / DCP_METADATA).is_file():
        return path, name
    models = models_in(path)
    if name in models:
        return models[name], None
    averaged = [key for key in models if is_ema(key)]
    use_averaged = name == "ema" and bool(averaged)
    choices = averaged if use_averaged else [key for key in models if key not in averaged]
    if len(choices or averaged) > 1:
        raise ChoiceError(
            f"{path} holds several models. Pass name= one of {', '.join(map(repr, models))}."
        )
    return models[(choices or averaged)[0]], None if use_averaged else name


def open_foreign(path: Path) -> Outline:
    """The outline of a file, an index, or a folder from `torch.distributed.checkpoint`."""
    if path.is_dir():
        return read_dcp(path)
    return _read_index(path) if path.suffix == ".json" else _read_file(path)


def _read_file(path: Path) -> Outline:
    file = Span.whole(path)
    with file.open() as stream:
        head = stream.read(512)
    if head[5:9] == b"\0\0\0{":  # the end of the header's length, and the start of its JSON
        return read_safetensors(file)
    if head.startswith(b"PK"):
        return read_zip(file)
    if head.startswith(b"\x80"):
        return read_legacy(file)
    _refuse_impostor(path, head)
    if len(head) < 9:
        raise damaged(path, f"is truncated: it has only {len(head)} bytes")
    raise CheckpointError(
        f"{path} is neither from torch.save nor safetensors: it starts with {head[:24]!r}."
    )


def _refuse_impostor(path: Path, head: bytes) -> None:
    """Name what a failed download or clone leaves where the checkpoint should be."""
    text = head.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    if not head:
        raise damaged(path, "is empty")
    if text.startswith(b"version https://git-lfs"):
        raise DamagedCheckpointError(
            f"{path} is a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`."
        )
    if text.startswith(b"<"):
        raise DamagedCheckpointError(
            f"{path} is an HTML or XML page, not a checkpoint: its download failed or needed a "
            "login. Open it to see why, and download the file again."
        )
    if head.startswith(_ARCHIVES) or head[257:262] == b"ustar":
        raise CheckpointError(f"{path} is an archive or a compressed file. Unpack it first.")


def _read_index(path: Path) -> Weights:
    """The tensors in the shards that an index lists, in its order."""
    text = path.read_bytes()
    _refuse_impostor(path, text[:512])
    with parsing(path, "it as JSON"):
        index = json.loads(text, object_pairs_hook=_without_repeats)
    homes = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(homes, dict) or not all(isinstance(home, str) for home in homes.values()):
        raise damaged(path, 'has no "weight_map" from the names of tensors to the names of files')

    paths = {home: shard_path(path, home) for home in dict.fromkeys(homes.values())}
    shards = {home: children(_read_file(shard)) for home, shard in paths.items()}
    for key, home in homes.items():
        if key not in shards[home]:
            raise damaged(paths[home], f"lacks {key!r}, which {path.name} says that it holds")
    tensors = {key: shards[home][key] for key, home in homes.items()}
    for shard in shards.values():  # what the index leaves out counts too, as in transformers
        tensors |= {key: value for key, value in shard.items() if key not in tensors}
    return tensors | dropped_ties(children(index.get("metadata")), tensors)


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    mapping: dict[str, object] = {}
    for key, value in pairs:
        if key in mapping and mapping[key] != value:
            raise ValueError(f"{key!r} is given twice")
        mapping[key] = value
    return mapping
