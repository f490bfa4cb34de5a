"""The keys that `from_pretrained` accepts for a transformers model, beside the model's own."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from typing import Any

import torch

from steadyrun._lazy import loaded_types
from steadyrun.checkpoint._foreign._outline import Weights
from steadyrun.checkpoint._wrappers import cleaner

# Constants that older versions stored as buffers.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.masked_bias$")


def pretrained_model(module: torch.nn.Module) -> Any | None:
    """`module` without its wrappers, if it is a transformers model."""
    if not (kinds := loaded_types("transformers.modeling_utils", "PreTrainedModel")):
        return None
    clean = cleaner(module)
    cores = (core for name, core in module.named_modules() if not clean(name))
    return next((core for core in cores if isinstance(core, kinds)), None)


def under_own_keys(weights: Weights, model: Any, keys: Collection[str]) -> Weights:
    """`weights` under the model's `keys` where they have one, without what it no longer stores."""
    if all(key in keys for key in weights):
        return weights
    rename, base = _renamer(model), f"{model.base_model_prefix}."
    ignored = "|".join([*_OBSOLETE, *(model._keys_to_ignore_on_load_unexpected or ())])
    fitted = {}
    for key, value in weights.items():
        forms = (f for k in (rename(key), key) for f in (k, base + k, k.removeprefix(base)))
        own = next((form for form in forms if form in keys), key)
        if own in keys or not re.search(ignored, key):
            fitted[key if own in fitted else own] = value
    return fitted


def never_saved(model: Any) -> Collection[str]:
    return model._keys_to_ignore_on_save or ()


def _renamer(model: Any) -> Callable[[str], str]:
    """From the name that a tensor has in published files to today's."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import (
            WeightConverter,
            WeightRenaming,
            rename_source_key,
        )
    except ImportError:  # before version 5, nothing else was renamed
        return lambda k: k.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
    changes = get_model_conversion_mapping(model)
    renamings = [change for change in changes if isinstance(change, WeightRenaming)]
    converters = [change for change in changes if isinstance(change, WeightConverter)]

    def rename(key: str) -> str:
        renamed, converter = rename_source_key(key, renamings, converters)
        return key if converter else renamed  # with a converter, the values change too

    return rename
