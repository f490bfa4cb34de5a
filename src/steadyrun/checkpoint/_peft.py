"""PEFT adapters, whose files hold a part of a model's weights under other names."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

import torch

from steadyrun.checkpoint._foreign._outline import Weights
from steadyrun.checkpoint._wrappers import cleaner

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_FILE_PREFIX = "base_model.model."


class PeftAdapter(TypedDict):
    """What an export needs to know of an adapter. A checkpoint stores it."""

    prefix: str  # of the PEFT model's keys, within the module that holds it
    config: str  # the text of adapter_config.json
    names: dict[str, str]  # each key of the adapter, without that prefix, with its name in the file
    changed: list[str]  # keys of the base model that differ from the pretrained ones
    problem: str | None  # why the file cannot be made by renaming tensors


def peft_adapter(module: torch.nn.Module, state: Mapping[str, object]) -> PeftAdapter | None:
    """The active adapter in `module`, whose state dict under clean keys is `state`."""
    if "peft" not in sys.modules:
        return None
    import peft

    for place, model in module.named_modules():
        if isinstance(model, peft.PeftModel) or vars(model).get("peft_config"):
            prefix = f"{cleaner(module)(place)}.".removeprefix(".")
            own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
            adapter = PeftAdapter(prefix=prefix, config="", names={}, changed=[], problem=None)
            try:
                _describe(adapter, model, own)
            except Exception as error:  # PEFT has dozens of methods, and none may stop a training
                adapter["problem"] = str(error)
            return adapter if adapter["names"] or adapter["problem"] else None
    return None


def adapter_beside(path: Path, keys: list[str]) -> PeftAdapter | None:
    """For the weights in `path`, if that is the file that PEFT wrote."""
    config = path.with_name(ADAPTER_CONFIG)
    if not path.name.startswith("adapter_model.") or not config.is_file():
        return None
    text, names = config.read_text("utf-8-sig", "replace"), {key: key for key in keys}
    return PeftAdapter(prefix="", config=text, names=names, changed=[], problem=None)


def _describe(adapter: PeftAdapter, model: Any, state: Weights) -> None:
    import peft

    active = getattr(model, "active_adapters", None) or list(model.peft_config)
    active = active() if callable(active) else active
    if len(active) != 1:
        raise ValueError(f"it has {len(active)} active adapters")
    config = model.peft_config[active[0]]
    # PEFT picks and renames the tensors. Given stand-ins, it shows how, and gathers no shard.
    shapes = {key: value.shape for key, value in state.items() if torch.is_tensor(value)}
    stand_ins = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    keys = {id(tensor): key for key, tensor in stand_ins.items()}
    prompt = [key for key in state if key.startswith(f"prompt_encoder.{active[0]}.")]
    if len(prompt) > 1:
        raise ValueError("a network computes its prompt")
    saved = peft.get_peft_model_state_dict(model, stand_ins, active[0], save_embedding_layers=False)
    if prompt:
        saved["prompt_embeddings"] = stand_ins[prompt[0]]
    if computed := [name for name, tensor in saved.items() if id(tensor) not in keys]:
        raise ValueError(f"PEFT computes its {computed[0]}")
    start = "" if isinstance(model, peft.PeftModel) else _FILE_PREFIX
    adapter["names"] = {keys[id(tensor)]: start + name for name, tensor in saved.items()}
    adapter["changed"] = [key for key in _changed(model, config) if key in state]
    settings = config.to_dict() | {"inference_mode": True}
    adapter["config"] = json.dumps(settings, indent=2, sort_keys=True, default=_as_json) + "\n"


def _changed(model: Any, config: Any) -> list[str]:
    """What training moves, and embeddings that were resized."""
    clean, resized = cleaner(model), set()
    with suppress(AttributeError, OSError, ValueError):  # no transformers model, or not pretrained
        origin = config.base_model_name_or_path
        base = origin and type(model.config).from_pretrained(origin, local_files_only=True)
        if base and base.vocab_size != model.config.vocab_size:
            layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
            resized = {id(parameter) for layer in layers for parameter in layer.parameters()}
    parameters = model.named_parameters(remove_duplicate=False)
    keys = [key for key, value in parameters if value.requires_grad or id(value) in resized]
    for place, layer in model.named_modules():
        if vars(layer).get("track_running_stats"):
            keys += dict(layer.named_buffers(place))
    return list(map(clean, keys))


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)
