"""What the files in other tools' checkpoint folders are called. This needs no torch."""

import re
from pathlib import Path

DCP_METADATA = ".metadata"
INDEX_SUFFIX = ".index.json"
# A part of a checkpoint: Hugging Face's, torch.distributed.checkpoint's, or our own.
SHARD = re.compile(r"-\d+-of-\d+\.|\.distcp$|^gen\w+-rank\d+-\d+\.safetensors$")

# In order of preference, for a model that is stored more than once.
_SUFFIXES = (".safetensors", f".safetensors{INDEX_SUFFIX}", ".bin", f".bin{INDEX_SUFFIX}")
_MAIN = re.compile(r"(diffusion_)?(pytorch_|adapter_)?model(_fsdp)?(_0)?(\.\w+)?")
# Accelerate's second model and so on, and an adapter beside its base model.
_FURTHER = re.compile(r"(pytorch_)?model(_fsdp)?_\d|adapter_model")


def is_ema(name: object) -> bool:
    """True of `model_ema`, `EMACallback` and `emaModel`, but not of `schema`."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(name))
    return "ema" in map(str.lower, words)


def models_in(folder: Path) -> dict[str, Path]:
    """Each model in a Hugging Face or Accelerate folder, by name; nothing for other folders."""
    paths = sorted(folder.iterdir())
    found: dict[str, Path] = {}
    for suffix in _SUFFIXES:
        for path in paths:
            name = path.name.removesuffix(suffix)
            if name != path.name and not name.startswith(".") and not SHARD.search(path.name):
                found.setdefault(name, path)
    for path in paths:
        if path.name.startswith("pytorch_model_fsdp") and (path / DCP_METADATA).is_file():
            found[path.name] = path

    main = [name for name in found if _MAIN.fullmatch(name)]
    main = main or [name for name, path in found.items() if path.name.endswith(INDEX_SUFFIX)]
    if not main:
        return {}
    # `model`, `pytorch_model` and `model.fp16` are one model in several formats.
    first = min(main, key=lambda name: (name.startswith("adapter_"), "." in name))
    further = [name for name in found if _FURTHER.fullmatch(name) or is_ema(name)]
    return {name: found[name] for name in (first, *further)}


def is_checkpoint_folder(folder: Path) -> bool:
    return (folder / DCP_METADATA).is_file() or bool(models_in(folder))
